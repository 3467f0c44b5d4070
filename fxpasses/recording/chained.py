"""A graph's segments, told as one graph."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from torch.fx import Node

from ..graph.nodes import value_of
from ..graph.segments import Segment
from ..graph.source import module_of, source_of
from ..memory.handover import bytes_of
from ..memory.live_bytes import across_graphs
from ..pipeline import Remark
from ..report import SavedTensor, Timeline
from .usage import Usage, thinned

Row = TypeVar("Row", Remark, SavedTensor)


def relocation(compiled: Segment, equal: Segment) -> Callable[[Row], Row]:
    """From a record of the segment that was compiled to that of an equal one."""
    pairs = list(zip(compiled.steps, equal.steps, strict=True))
    modules = {module_of(old): module_of(new) for old, new in reversed(pairs)}
    sources = {source_of(old): source_of(new) for old, new in reversed(pairs)}
    return lambda row: dataclasses.replace(
        row, module=modules.get(row.module, row.module), source=sources.get(row.source, row.source)
    )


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
            summed = [n for n in weights if last_reader[n] is not segment and _has_gradient(n)]
            left = max(0, left - sum(map(bytes_of, summed)))
            halves.append((forward, [*(max(0, n - twice) for n in backward), left], forward[-1]))
    totals = across_graphs(halves)
    lines = (totals[: len(halves)], totals[len(halves) :])
    live = Timeline(*(thinned([n for half in line for n in half]) for line in lines if line))
    return Usage(saved, [row for _, usage in parts for row in usage.copies], live)


def _has_gradient(node: Node) -> bool:
    return getattr(value_of(node), "requires_grad", False)
