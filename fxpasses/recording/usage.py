"""What a pair of graphs saves, and how much is alive as it runs."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from torch.fx import GraphModule, Node

from .. import _torch
from ..graph.halves import (
    first_reader,
    gradient_nodes,
    gradient_reader,
    saved_by_forward,
    saved_in_joint,
)
from ..graph.listing import dtype_name, operation_name
from ..graph.meta import WHY_SAVED
from ..graph.nodes import example_sizes, input_index, is_random, nbytes, outputs, value_of
from ..graph.segments import Boundary
from ..graph.source import module_of, source_of
from ..graph.storage import view_root, with_views
from ..memory.live_bytes import estimate
from ..memory.step import Step, split_step
from ..memory.stock import Pair
from ..memory.tags import PRIVATE_COPY
from ..report import SavedTensor, Timeline
from .places import Place

POINTS_IN_A_HALF = 240


class Usage(NamedTuple):
    saved: Sequence[SavedTensor] = ()
    copies: Sequence[SavedTensor] = ()
    live: Timeline = Timeline()
    # By a tensor's name: its index among the traced graph's inputs, and among its outputs.
    inputs: Mapping[str, int] = {}
    outputs: Mapping[str, int] = {}
    # By a saved tensor's name: the inputs that it is computed from, if nothing else decides it.
    made_from: Mapping[str, Sequence[int]] = {}


def usage_of(
    pair: Pair, num_outputs: int, boundary: Boundary, place: Place, is_for_inductor: bool
) -> Usage:
    forward, backward = pair
    step = split_step(
        *(forward, backward, num_outputs, boundary),
        is_for_inductor=is_for_inductor,
        activations=place.activations,
        caller_holds_outputs=place.ends_forward,
    )
    by_name = {node.name: node for node in step.saved}
    gradients, relaid = gradient_nodes(backward.graph), step.saved_relaid
    returned = {view_root(node) for node in step.outputs}
    saved, copies = [], []
    for node in saved_by_forward(forward, num_outputs):
        is_activation = node.op == "call_function" or node in step.activations
        if not (is_activation or node in relaid):
            continue
        received = [by_name[view.name] for view in with_views(node) if view.name in by_name]
        reader = gradient_reader(received, gradients)
        if node.meta.get(WHY_SAVED) == PRIVATE_COPY and _is_from_caller(node, step):
            copies.append(row_of(node, reader, _why_saved(node, returned)))
        elif is_activation:
            saved.append(row_of(node, reader, _why_saved(node, returned)))
        else:
            copies.append(row_of(node, reader, "Inductor's channels-last copy of an input"))
    live = estimate(step)
    timeline = Timeline(thinned(live.forward), thinned(live.backward))
    return Usage(saved, copies, timeline, *_ports(forward, step), _made_from(forward, saved))


def _ports(forward: GraphModule, step: Step) -> tuple[dict[str, int], dict[str, int]]:
    inputs = {
        node.name: index for node in step.activations if (index := input_index(node)) is not None
    }
    pairs = zip(
        _torch.tracing.user_output_indices(forward.graph), outputs(forward.graph), strict=False
    )
    return inputs, {view_root(n).name: i for i, n in pairs if i is not None and isinstance(n, Node)}


def _made_from(forward: GraphModule, saved: Sequence[SavedTensor]) -> dict[str, list[int]]:
    unknown = -1
    found: dict[str, set[int]] = {}
    for node in forward.graph.nodes:
        found[node.name] = set().union(*(found[each.name] for each in node.all_input_nodes))
        if node.op == "placeholder" or is_random(node):
            index = input_index(node) if node.op == "placeholder" else None
            found[node.name].add(unknown if index is None else index)
    return {row.node: sorted(found[row.node]) for row in saved if unknown not in found[row.node]}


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


def _is_from_caller(copy: Node, step: Step) -> bool:
    original = view_root(copy.all_input_nodes[0])
    return original.op == "placeholder" and original not in step.activations


def _why_saved(node: Node, returned: Collection[Node]) -> str:
    if node.op == "placeholder":
        return "an earlier graph or segment made it, so this one cannot rebuild it"
    if node in returned:
        return "it is an output too"
    return node.meta.get(WHY_SAVED, "the partitioner chose it")


def thinned(totals: list[int]) -> tuple[int, ...]:
    """Fewer points, which keep the peaks and what is left at the end."""
    *during, left = totals
    count = min(len(during), POINTS_IN_A_HALF - 1)
    edges = [i * len(during) // count for i in range(count + 1)]
    return *(max(during[start:stop]) for start, stop in itertools.pairwise(edges)), left


def _backward_name(node: Node) -> str:
    """The operator as autograd called it, before any decomposition."""
    original = node.meta.get("original_aten")
    if isinstance(original, _torch.OpOverload):
        return original.overloadpacket.__name__
    return operation_name(node)
