"""What a pair of graphs saves, and how much is alive as it runs."""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch.fx import GraphModule, Node

from .. import _torch
from ..analysis.layout import copied_inputs
from ..analysis.listing import dtype_name, operation_name
from ..analysis.liveness import live_bytes
from ..analysis.nodes import example_sizes, nbytes, outputs, tensor_of, value_of
from ..analysis.saved import (
    WHY_SAVED,
    first_reader,
    gradient_nodes,
    gradient_reader,
    is_tangent,
    saved_by_forward,
    saved_in_joint,
    view_root,
    with_views,
)
from ..analysis.source import module_of, source_of
from ..report import SavedTensor, Timeline

POINTS_IN_A_HALF = 240


class Usage(NamedTuple):
    saved: Sequence[SavedTensor] = ()
    copies: Sequence[SavedTensor] = ()
    live: Timeline = Timeline()


def usage_of(
    forward: GraphModule,
    backward: GraphModule,
    num_outputs: int,
    activations: Collection[int],
    is_for_inductor: bool,
) -> Usage:
    """`activations` are the inputs that an earlier graph computed."""
    inputs = backward.graph.find_nodes(op="placeholder")
    by_name = {node.name: node for node in inputs}
    gradients = gradient_nodes(backward.graph)
    copied = copied_inputs(forward) if is_for_inductor else set()
    results = outputs(forward.graph)
    returned = {view_root(node) for node in results[:num_outputs] if isinstance(node, Node)}
    saved, copies = [], []
    held_by_forward: dict[Node, int] = {}
    held = {n: nbytes(value_of(n)) for n in inputs if is_tangent(n) and tensor_of(n) is not None}
    for node in saved_by_forward(forward, num_outputs):
        is_activation = node.op == "call_function" or _input_index(node) in activations
        if not (is_activation or node in copied):
            continue
        received = [by_name[view.name] for view in with_views(node) if view.name in by_name]
        reader = gradient_reader(received, gradients)
        if is_activation:
            saved.append(row_of(node, reader, _why_saved(node, returned)))
        else:
            copies.append(row_of(node, reader, "Inductor's channels-last copy of an input"))
        held.update((twin, nbytes(value_of(node))) for twin in received[:1])
        if node.op == "placeholder":
            held_by_forward[node] = nbytes(value_of(node))
    repeated = {node for node in backward.graph.nodes if node not in gradients}
    live = Timeline(
        _thinned(live_bytes(forward.graph, held_by_forward, copied=copied)),
        _thinned(live_bytes(backward.graph, held, repeated=repeated)),
    )
    return Usage(saved, copies, live)


def saved_in_unsplit(graph_module: GraphModule) -> list[SavedTensor]:
    backward = gradient_nodes(graph_module.graph)
    saved = (node for node in saved_in_joint(graph_module.graph) if node.op == "call_function")
    return [row_of(node, first_reader(node, among=backward)) for node in saved]


def row_of(node: Node, reader: Node | None = None, fate: str = "") -> SavedTensor:
    value = value_of(node)
    # An input has no line of its own, so it takes that of its first use.
    origin = node if node.op == "call_function" else next(iter(node.users), node)
    return SavedTensor(
        node=node.name,
        shape=str(list(value.shape)),
        example_shape=example_sizes(value.shape),
        dtype=dtype_name(value.dtype),
        nbytes=nbytes(value),
        needed_by=_backward_name(reader) if reader else "",
        source=source_of(origin),
        module=module_of(origin),
        fate=fate,
    )


def _why_saved(node: Node, returned: Collection[Node]) -> str:
    if node.op == "placeholder":
        return "an earlier graph made it, so this one cannot rebuild it"
    if node in returned:
        return "it is an output too"
    return node.meta.get(WHY_SAVED, "the partitioner chose it")


def _thinned(totals: list[int]) -> tuple[int, ...]:
    """Fewer points, which keep the peaks."""
    count = min(len(totals), POINTS_IN_A_HALF)
    edges = [i * len(totals) // count for i in range(count + 1)]
    return tuple(max(totals[start:stop]) for start, stop in itertools.pairwise(edges))


def _input_index(node: Node) -> int | None:
    return getattr(node.meta.get("desc"), "idx", None)


def _backward_name(node: Node) -> str:
    """The operator as autograd called it, before any decomposition."""
    original = node.meta.get("original_aten")
    if isinstance(original, _torch.OpOverload):
        return original.overloadpacket.__name__
    return operation_name(node)
