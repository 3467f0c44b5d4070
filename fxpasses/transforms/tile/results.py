"""How a tile's values become a loop's results: side by side, or combined into a total."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from ...graph.builder import Builder
from ...graph.nodes import arguments, aten, parts_of
from ...graph.values import shape_of, tensor_of, tensors_in, value_of
from ...ops.axes import Axis, AxisMap
from ...ops.axes.rules import Combine, dimensions_of
from ...ops.heads import factors_of
from ...ops.linear import is_zero
from ...ops.registry import REDUCTIONS
from ...planning.tiles.online import OnlineSum
from ...planning.tiles.price import sum_dtype
from ...planning.tiles.stretch import Tile
from ...runtime.tiles.products import add_product
from .body import Body
from .resize import with_cuts

# Makes a value of the stretch's graph from the loop's results, which go by the body's placeholders.
Finish = Callable[[Builder, dict[Node, Node]], Node]


class Results:
    """Adds each result of a loop to its body. `finish` has what is to replace the graph's nodes."""

    def __init__(self, body: Body) -> None:
        self._body, self._build = body, body.build
        self.finish: dict[Node, Finish] = {}
        self._maxima: dict[Node, tuple[Node, Node]] = {}  # Before this tile, and with it.
        for node in body.loop.results:
            found = body.stretch.maps[node]
            if found.result is not None:
                self._side_by_side(node, found, found.result)
            elif node in body.stretch.online:
                self._online_sum(node, body.stretch.online[node])
            elif found.combine in (Combine.MAXIMUM, Combine.MINIMUM):
                self._extreme(node, found)
            elif found.combine in (Combine.FIRST_MAXIMUM, Combine.FIRST_MINIMUM):
                self._first_extreme(node, found)
            else:
                self._sum(node, found)
        for total, new in self._maxima.values():  # A rescaled sum has read the old one by now.
            body.write(total, new)

    def _side_by_side(self, node: Node, found: AxisMap, axis: Axis) -> None:
        body, tile = self._body, Tile(node, axis)
        is_read = any(tile in body.stretch.needs(each) for each in body.loop.computed)
        for part in parts_of(node):
            result = body.result(part, axis)
            if _is_product(node) and axis.outer == 1 and not is_read:
                self._build.call(
                    add_product(), result, *(body.operand(n, found) for n in factors_of(node)), 0
                )
            else:
                body.write(result, self._part(part, body.value(tile)))
            self.finish[part] = lambda build, made, n=result: with_cuts(build, made[n], axis)  # type: ignore[misc]

    def _sum(self, node: Node, found: AxisMap) -> None:
        body, build = self._body, self._build
        value = self._masked(found, lambda _: 0)
        summed = None
        for part in parts_of(node):
            dtype = sum_dtype(value_of(part).dtype)
            total = body.result(part, None, dtype, 0)
            self.finish[part] = functools.partial(_finished_sum, node, found, total)
            if _is_product(node) and dtype.is_floating_point:
                build.call(add_product(), total, *map(value, factors_of(node)), 1)
                continue
            if found.combine is Combine.SCATTER:
                body.write(
                    total,
                    body.applied(node, found, functools.partial(self._into, node, total, value)),
                )
                continue
            if found.combine is Combine.PICK:
                summed = self._picked(node, value)
            elif node in REDUCTIONS:
                source, dims = value(node.all_input_nodes[0]), dimensions_of(node)
                summed = build.call(aten.sum.dim_IntList, source, dims, dtype=dtype)
                summed = build.reshape(summed, build.lengths(shape_of(node)))
            else:
                summed = summed or body.applied(node, found, value)
            body.write(total, build.call(aten.add.Tensor, total, self._part(part, summed)))

    def _into(self, node: Node, total: Node, value: Callable[[Node], Any], operand: Node) -> Any:
        """An operand of a scatter that adds into the total, and not into its base."""
        if operand is node.args[0]:
            return total
        is_added = tensor_of(operand) is not None and value_of(operand).is_floating_point()
        return (
            self._build.cast(value(operand), value_of(total).dtype) if is_added else value(operand)
        )

    def _picked(self, node: Node, value: Callable[[Node], Any]) -> Node:
        """A gather's elements that lie in this tile, and zeros."""
        call, given = self._build.call, arguments(node)
        index = call(aten.sub.Tensor, self._body.checked(given["index"]), self._body.start)
        last = self._build.arithmetic(operator.sub, self._body.length, 1)
        inside = call(aten.clamp.default, index, 0, last)
        picked = call(aten.gather.default, value(given["self"]), given["dim"], inside)
        return call(
            aten.where.self, call(aten.eq.Tensor, index, inside), picked, self._constant(0, picked)
        )

    def _extreme(self, node: Node, found: AxisMap) -> None:
        body, is_maximum = self._body, found.combine is Combine.MAXIMUM
        total = body.result(node, None, start=_least(node, is_maximum))
        own = body.applied(node, found, self._masked(found, lambda n: _least(n, is_maximum)))
        new = self._build.call(
            aten.maximum.default if is_maximum else aten.minimum.default, total, own
        )
        self._maxima[node], self.finish[node] = (total, new), lambda _, made: made[total]

    def _first_extreme(self, node: Node, found: AxisMap) -> None:
        """As in eager mode, the first of equals wins, and a NaN beats every number."""
        body, call, source = self._body, self._build.call, node.all_input_nodes[0]
        is_maximum, like = found.combine is Combine.FIRST_MAXIMUM, tensors_in([node])[0]
        op, beats = (aten.max.dim, aten.gt.Tensor) if is_maximum else (aten.min.dim, aten.lt.Tensor)
        both = call(
            op, body.operand(source, found), *dimensions_of(node), arguments(node)["keepdim"]
        )
        own, index = (call(operator.getitem, both, i) for i in (0, 1))
        best = body.result(like, None, value_of(source).dtype, _least(source, is_maximum))
        place = body.result(like, None, torch.int64, 0)
        is_nan, was_number = call(aten.ne.Tensor, own, own), call(aten.eq.Tensor, best, best)
        is_first_nan = call(aten.logical_and.default, is_nan, was_number)
        wins = call(aten.logical_or.default, call(beats, own, best), is_first_nan)
        body.write(best, call(aten.where.self, wins, own, best))
        body.write(
            place, call(aten.where.self, wins, call(aten.add.Tensor, index, body.start), place)
        )
        for part in parts_of(node):
            total = best if part is not node and part.args[1] == 0 else place
            self.finish[part] = lambda _, made, total=total: made[total]  # type: ignore[misc]

    def _online_sum(self, node: Node, online: OnlineSum) -> None:
        body, build, call = self._body, self._build, self._build.call
        found, (old, new) = body.stretch.maps[online.maximum], self._maxima[online.maximum]

        def finite(maximum: Node) -> Node:
            is_infinite = call(aten.eq.Scalar, call(aten.abs.default, maximum), math.inf)
            return call(aten.where.self, is_infinite, self._constant(0, maximum), maximum)

        def exponential(scores: Node) -> Node:
            values = {online.chain[0]: call(aten.sub.Tensor, scores, finite(new))}
            for step in online.chain[1:]:
                values[step] = body.applied(
                    step, AxisMap(None, {}), lambda n: values.get(n) or body.value(Tile(n, None))
                )
            return values[online.chain[-1]]

        ((scores, axis),) = found.operands.items()
        terms = self._where_kept(exponential(body.operand(scores, found)), axis, 0)
        own = call(aten.sum.dim_IntList, terms, dimensions_of(node), True)
        total = body.result(node, None, start=0)
        before = build.reshape(total, build.lengths(shape_of(online.maximum)))
        rescaled = call(aten.mul.Tensor, before, exponential(finite(old)))
        rescaled = call(aten.where.self, call(aten.eq.Scalar, old, -math.inf), before, rescaled)
        body.write(total, call(aten.add.Tensor, rescaled, own))
        self.finish[node] = lambda _, made: made[total]

    def _masked(self, found: AxisMap, neutral: Callable[[Node], Any]) -> Callable[[Node], Any]:
        """Operands in which the places that were cut away change no total."""

        def value(node: Node) -> Any:
            whole, axis = self._body.operand(node, found), found.operands.get(node)
            return self._where_kept(whole, axis, neutral(node)) if axis else whole

        return value

    def _where_kept(self, value: Node, axis: Axis, fill: Any) -> Node:
        if not axis.cuts:
            return value
        kept = self._body.kept(axis, value_of(value).ndim)
        return self._build.call(aten.where.self, kept, value, self._constant(fill, value))

    def _constant(self, fill: Any, like: Node) -> Node:
        return self._build.full([], fill, value_of(like).dtype)

    def _part(self, part: Node, value: Node) -> Node:
        is_one_of = part.target is operator.getitem and part not in self._body.loop.results
        return self._build.call(operator.getitem, value, part.args[1]) if is_one_of else value


def _finished_sum(
    node: Node, found: AxisMap, total: Node, build: Builder, made: dict[Node, Node]
) -> Node:
    result, source = made[total], node.all_input_nodes[0]
    if found.combine is Combine.MEAN:
        count = math.prod(shape_of(source)[dim] for dim in dimensions_of(node))
        result = build.call(aten.div.Tensor, result, *build.lengths([count]))
    elif found.combine is Combine.SCATTER and not is_zero(source):
        result = build.call(aten.add.Tensor, source, result)
    return result


def _is_product(node: Node) -> bool:
    return node.target in (aten.mm.default, aten.bmm.default)


def _least(node: Node, is_maximum: bool) -> Any:
    """What every other value of its dtype beats."""
    dtype = value_of(node).dtype
    if dtype.is_floating_point or dtype == torch.bool:
        return not is_maximum if dtype == torch.bool else -math.inf if is_maximum else math.inf
    return torch.iinfo(dtype).min if is_maximum else torch.iinfo(dtype).max
