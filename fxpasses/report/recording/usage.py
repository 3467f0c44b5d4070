"""What a pair of graphs, or a chain of them, saves, and how much is alive as it runs."""

import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch.fx import GraphModule, Node

from ... import _torch
from ...graph.describe import dtype_name, module_of, operation_name, source_of
from ...graph.joint import gradient_nodes, gradient_reader, saved_by_forward, user_outputs
from ...graph.meta import PRIVATE_COPY, WHY_SAVED
from ...graph.nodes import input_index
from ...graph.segments import Boundary, Segment
from ...graph.storage import view_root, with_views
from ...graph.values import bytes_of, example_sizes, nbytes, requires_grad, value_of
from ...liveness.estimate import estimate
from ...liveness.graph_pair import pair_of
from ...liveness.lifetimes import across_graphs
from ...ops.registry import RANDOM
from ...planning.ownership import Halves
from ..data import GraphReport, SavedTensor, Timeline

POINTS_IN_A_HALF = 240


class Place(NamedTuple):
    label: str
    activations: tuple[int, ...]  # The inputs that an earlier graph computed, and did not save.
    ends_forward: bool  # If so, the caller is taken to hold its outputs through backward.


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
    pair: Halves, num_outputs: int, boundary: Boundary, place: Place, is_for_inductor: bool
) -> Usage:
    forward, backward = pair
    step = pair_of(
        *pair, num_outputs, boundary, is_for_inductor=is_for_inductor, activations=place.activations
    )
    step.caller_holds_outputs = place.ends_forward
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
        original = view_root(node.all_input_nodes[0]) if PRIVATE_COPY in node.meta else None
        if original and original.op == "placeholder" and original not in step.activations:
            copies.append(row_of(node, reader, _why_saved(node, returned)))
        elif is_activation:
            saved.append(row_of(node, reader, _why_saved(node, returned)))
        else:
            copies.append(row_of(node, reader, "Inductor's channels-last copy of an input"))
    live = estimate(step)
    timeline = Timeline(thinned(live.forward), thinned(live.backward))
    inputs = {n.name: index for n in step.activations if (index := input_index(n)) is not None}
    results = {view_root(n).name: index for index, n in user_outputs(forward.graph).items()}
    return Usage(saved, copies, timeline, inputs, results, _made_from(forward, saved))


def _made_from(forward: GraphModule, saved: Sequence[SavedTensor]) -> dict[str, list[int]]:
    unknown = -1
    found: dict[str, set[int]] = {}
    for node in forward.graph.nodes:
        found[node.name] = set().union(*(found[each.name] for each in node.all_input_nodes))
        if node.op == "placeholder" or node in RANDOM:
            index = input_index(node) if node.op == "placeholder" else None
            found[node.name].add(unknown if index is None else index)
    return {row.node: sorted(found[row.node]) for row in saved if unknown not in found[row.node]}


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
        return "an earlier graph or segment made it, so this one cannot recompute it"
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


def relocated(record: GraphReport, compiled: Segment, equal: Segment) -> GraphReport:
    """From the record of the segment that was compiled to that of an equal one."""
    pairs = list(zip(compiled.steps, equal.steps, strict=True))
    modules = {module_of(old): module_of(new) for old, new in reversed(pairs)}
    sources = {source_of(old): source_of(new) for old, new in reversed(pairs)}

    def moved(row: Any) -> Any:
        module, source = modules.get(row.module, row.module), sources.get(row.source, row.source)
        return replace(row, module=module, source=source)

    lists = "remarks", "saved_before", "saved_after", "copies_before", "copies_after"
    rows: dict[str, Any] = {name: list(map(moved, getattr(record, name))) for name in lists}
    return replace(record, **rows)


def chained(parts: Sequence[tuple[Segment, Usage]], *, as_one_graph: bool) -> Usage:
    """A tensor that several segments save counts once, and so does a shared weight's gradient.

    One graph, such as stock's, would also make once what each segment makes from the same inputs.
    """
    saved: list[SavedTensor] = []
    seen: set[Hashable] = set()
    halves = []
    last_reader = {node: segment for segment, _ in parts for node in segment.inputs}
    for segment, usage in parts:
        ports = {name: segment.outputs[i][0] for name, i in usage.outputs.items()}
        ports |= {name: segment.inputs[i] for name, i in usage.inputs.items()}
        values: dict[str, Hashable] = {}
        for row in usage.saved:
            if row.node in ports:
                values[row.node] = ports[row.node]
            elif as_one_graph and row.node in usage.made_from:
                inputs = frozenset(segment.inputs[i] for i in usage.made_from[row.node])
                values[row.node] = row.source, row.shape, row.dtype, inputs
        saved += [row for row in usage.saved if values.get(row.node) not in seen]
        twice = sum(row.nbytes for row in usage.saved if values.get(row.node) in seen)
        seen.update(values.values())
        if usage.live.forward:
            forward = [max(0, total - twice) for total in usage.live.forward]
            *backward, left = usage.live.backward
            weights = (n for n in segment.inputs if n.op == "placeholder")
            summed = [n for n in weights if last_reader[n] is not segment and requires_grad(n)]
            left = max(0, left - sum(map(bytes_of, summed)))
            halves.append((forward, [*(max(0, n - twice) for n in backward), left], forward[-1]))
    totals = across_graphs(halves)
    lines = (totals[: len(halves)], totals[len(halves) :])
    live = Timeline(*(thinned([n for half in line for n in half]) for line in lines if line))
    return Usage(saved, [row for _, usage in parts for row in usage.copies], live)
