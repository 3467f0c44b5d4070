"""Where backward's loop can run in forward, for a gradient of ones, so that nothing runs twice."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from ... import _torch
from ...graph.nodes import maker_of, parts_of
from ...graph.values import are_equal, shape_of, tensor_of, tensors_in
from ...ops.axes import Axis, map_to
from ...ops.linear import is_linear_in
from .stretch import BACKWARD, Stretch, Tile


class Pivot(NamedTuple):
    """The one value through which the loss's gradient reaches a loop."""

    node: Node
    axis: Axis | None  # If it has a number for each row of the results, and not one for all.
    chain: list[Node]  # From the results back to it.
    results: list[Node]


def pivot_of(stretch: Stretch) -> Pivot | None:
    """The farthest one up to which all is linear, and can run in forward's last loop."""
    late, stages = stretch.survey.late, [loop.stage for loop in stretch.loops]
    if BACKWARD not in stages[1:]:
        return None
    before, loop = (stretch.loops[stages.index(BACKWARD) - back] for back in (1, 0))
    results = [part for node in loop.results for part in parts_of(node)]
    # Before loss scaling they would underflow.
    if any(each.dtype == torch.float16 for each in tensors_in(n for n, _ in loop.computed)):
        return None
    position = {node: -i for i, node in enumerate(late)}
    rows = {node: _rows_of(node, stretch) for node in results}
    is_by_rows = all(rows.values())
    pending, chain, found = sorted((position[n], n) for n in rows), list[Node](), None
    while pending:
        _, node = heapq.heappop(pending)
        if not pending and chain and tensor_of(node) is not None:
            if are_equal(math.prod(shape_of(node)), 1):
                found = Pivot(node, None, list(chain), results)
            elif is_by_rows and not found and _is_one_per_row(node, rows[node]):
                found = Pivot(node, rows[node][1], list(chain), results)
        if not is_linear_in(node, late):
            break
        mapped = stretch.maps.get(node)
        ways = [axis and map_to(node, axis) for axis in rows[node]] if is_by_rows else []
        for operand in stretch.survey.operands[node]:
            if operand not in late:
                tile = Tile(operand, mapped.operands.get(operand) if mapped else None)
                if stretch.stage_for(tile) > before.stage:
                    return found
                continue
            own = [way.operands.get(operand) if way else None for way in ways]
            if operand not in rows:
                heapq.heappush(pending, (position[operand], operand))
            is_lost = any(axis and not kept for axis, kept in zip(rows[node], own, strict=False))
            is_by_rows &= rows.setdefault(operand, own) == own and not is_lost
        chain.append(node)
    return found


def _rows_of(result: Node, stretch: Stretch) -> list[Axis | None]:
    """A matrix's rows as three axes: the outer part, the stretch's own, and the inner part."""
    axis = stretch.maps[maker_of(result)].result
    if axis is None or axis.cuts or len(shape_of(result)) != 2:
        return []
    length = _torch.sizes.expression(stretch.length)
    outer = None if axis.outer == 1 else Axis(axis.dim, 1, length * axis.inner)
    inner = None if axis.inner == 1 else Axis(axis.dim, axis.outer * length, 1)
    return [outer, axis, inner]


def _is_one_per_row(node: Node, rows: Sequence[Axis | None]) -> bool:
    """Whether it has these axes in this order, and nothing else."""
    sizes, count = list(map(_torch.sizes.expression, shape_of(node))), 1
    for axis in filter(None, rows):
        before = math.prod(sizes[: axis.dim]) * axis.outer
        length = _torch.sizes.quotient(sizes[axis.dim], axis.outer * axis.inner)
        if (
            _torch.sizes.quotient(before, count) != 1
            or not length
            or (axis.cuts and axis is not rows[1])
        ):
            return False
        count *= length
    return _torch.sizes.quotient(math.prod(sizes), count) == 1
