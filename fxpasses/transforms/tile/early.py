"""Taking a loop's gradients in forward and scaling them in backward, so no matmul runs twice."""

import heapq
import math
from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from ...graph.builder import Builder
from ...graph.joint import gradient_nodes
from ...graph.nodes import aten, data_operands, is_operator
from ...graph.storage import is_view
from ...graph.values import are_equal, shape_of, value_of
from ...ops.axes import Layout, Use, reading, whole
from ...ops.registry import LINEAR_IN, op_name
from ...runtime.tile_loop import sum_dtype
from .body import as_matrix
from .regions import BACKWARD, Loop, Regions


class Pivot(NamedTuple):
    """The one value through which the loss's gradient reaches a loop."""

    node: Node
    rows: Layout | None  # If it is a number for each row, and not one for all.
    chain: list[Node]  # From the loop's results back to it.


def take_gradients_early(graph: Graph, heads: list[Node]) -> bool:
    regions, changed = Regions(graph, heads), False
    for loop in (loop for loop in regions.loops if loop.stage >= BACKWARD):
        earlier = (n.stage for n in regions.loops if n.stage < BACKWARD and n.heads & loop.heads)
        stage = max(earlier, default=None)
        # Before loss scaling they would underflow.
        is_safe = all(value_of(head).dtype != torch.float16 for head in loop.heads)
        pivot = _pivot(loop, regions, stage) if is_safe and stage is not None else None
        if pivot is not None:
            _compute_for_one(pivot, loop)
            changed = True
    graph.eliminate_dead_code()
    return changed


def _pivot(loop: Loop, regions: Regions, stage: float) -> Pivot | None:
    """The farthest one up to which all is linear, and can run in forward's loop at `stage`."""
    late = gradient_nodes(next(iter(loop.heads)).graph)
    position = {node: -i for i, node in enumerate(late)}
    sinks = [*loop.results, *loop.tails]
    if not all(node in late for node in sinks):
        return None
    # How the loop would read each value. None is as a whole, from outside.
    layouts: dict[Node, Layout | None] = dict.fromkeys(loop.tails)
    layouts |= {node: regions.members[node].layout for node in loop.results}
    pending, chain, found = sorted((position[n], n) for n in layouts), list[Node](), None
    is_by_rows = not any(tail.sums_rows for tail in loop.tails.values())
    while pending:
        _, node = heapq.heappop(pending)
        layout = layouts[node]
        if not pending and chain:
            if are_equal(math.prod(shape_of(node)), 1):
                found = Pivot(node, None, list(chain))
            elif is_by_rows and layout and layout.classes is None and not found:
                found = Pivot(node, layout, list(chain))
        if not _is_linear_in(node, late):
            break
        uses = _uses(node, layout, loop, regions)
        for operand in data_operands(node):
            use = uses.get(operand)
            if operand not in late:
                if (regions.stage_for(use) if use else regions.ready(operand)) > stage:
                    return found
                continue
            wanted = use.layout if use and not use.is_broadcast else None
            if operand not in layouts:
                heapq.heappush(pending, (position[operand], operand))
            if layouts.setdefault(operand, wanted) != wanted:
                layouts[operand] = None
            is_by_rows &= layouts[operand] is not None
        chain.append(node)
    return found


def _uses(node: Node, layout: Layout | None, loop: Loop, regions: Regions) -> dict[Node, Use]:
    if node in loop.tails:
        wide = loop.tails[node].wide
        return {wide: whole(wide, regions.members[wide].layout)}
    found = layout and reading(node, layout)
    return {use.node: use for use in found.uses} if found else {}


def _compute_for_one(pivot: Pivot, loop: Loop) -> None:
    """Compute the chain again from a pivot of ones, and scale what comes of it."""
    like, graph = value_of(pivot.node), pivot.node.graph
    build = Builder(pivot.chain[-1])
    options = {"dtype": like.dtype, "device": like.device}
    copies = {pivot.node: build.call(aten.full.default, build.lengths(like.shape), 1, **options)}

    def copied(operand: Node) -> Any:
        is_length = isinstance(value_of(operand), torch.SymInt)
        return build.lengths([value_of(operand)])[0] if is_length else copies.get(operand, operand)

    for node in reversed(pivot.chain):
        build = Builder(node)
        with graph.inserting_before(node):
            copies[node] = graph.node_copy(node, copied)
        copies[node].meta.pop("partitioner_tag", None)
    # A row's result that is needed elsewhere keeps its loop in backward, and this form then loses.
    for node in (*loop.tails, *(loop.results if pivot.rows is None else ())):
        build, dtype = Builder(node), value_of(node).dtype
        if pivot.rows is None:
            scale = build.reshape(pivot.node, [])
        else:
            scale = as_matrix(build, whole(pivot.node, pivot.rows), fill=0)
            scale = build.permute(scale, [1, 0] if loop.tails[node].is_transposed else [0, 1])
        scaled = build.call(aten.mul.Tensor, build.cast(copies[node], sum_dtype(dtype)), scale)
        node.replace_all_uses_with(build.cast(scaled, dtype))


def _is_linear_in(node: Node, scaled: Container[Node]) -> bool:
    """A gradient's formula is, but a custom `backward` need not be: it may clip, for one."""
    if not is_operator(node) or not getattr(value_of(node), "is_floating_point", bool)():
        return False
    name = op_name(node)
    if is_view(node):
        return value_of(node).dtype == value_of(node.args[0]).dtype
    if name == "cat":
        return all(part in scaled or _is_zero(part) for part in node.all_input_nodes)
    if name == "fma":
        *factors, term = node.args
        count = sum(_is_in(factor, scaled) for factor in factors)
        return count == 1 and (_is_in(term, scaled) or _is_zero(term))
    rule = next((rule for group, rule in LINEAR_IN.items() if node in group), None)
    if rule is None or node.kwargs.keys() & {"rounding_mode", "reduce"}:
        return False
    how_many, places = rule
    found = [i for i, arg in enumerate(node.args) if _is_in(arg, scaled)]
    if not set(found) <= set(places) or (name == "scatter" and len(node.args) > 4):
        return False
    if how_many is any:
        return len(found) == 1
    return all(i in found or i >= len(node.args) or _is_zero(node.args[i]) for i in places)


def _is_in(arg: object, scaled: Container[Node]) -> bool:
    return isinstance(arg, Node) and hasattr(value_of(arg), "dtype") and arg in scaled


def _is_zero(arg: object) -> bool:
    if not isinstance(arg, Node):
        return arg == 0
    name = op_name(arg)
    if name in ("full", "scalar_tensor"):
        return _is_zero(arg.args[name == "full"])
    return (is_view(arg) or name in ("clone", "convert_element_type")) and _is_zero(arg.args[0])
