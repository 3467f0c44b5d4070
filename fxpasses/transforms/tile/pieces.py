"""Joining again what the user's code does piece by piece, so that one loop can tile all of it.

The pieces are the slices of a large tensor, or the results of one weight's matmuls. They are joined
only if each goes through the same operators.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torch.fx import Node

from ... import _torch, config
from ...graph.builder import Builder
from ...graph.joint import gradient_nodes
from ...graph.nodes import arguments, aten, calls_of, data_operands, data_users, parts_of, reachable
from ...graph.values import elements_of, has_shape, shape_of, tensor_nodes, tensor_of, value_of
from ...ops.axes import Axis, AxisMap, Slice, map_from, map_to
from ...ops.axes.rules import Combine, dimensions_of
from ...ops.linear import is_zero
from ...ops.registry import POINTWISE, RESHAPES, op_name
from ...planning.tiles.price import sum_dtype
from .families import Family, are_alike, is_same, last_before_sum, meet_in_a_sum, operands_in_order
from .resize import copied_as, laid_out_as, resized, shape_with, with_cuts


class _Unalike(Exception):
    """The pieces go different ways."""


def join_pieces(seed: Node, large: Collection[Node]) -> Node:
    """`large` are the tensors around the seed. Returns what now stands for the seed."""
    for family, axis, whole in [*_slices(large), *_matmuls(seed)]:
        if not all(node.users for node in family):
            continue
        try:
            joined = _Join(family, axis, whole).apply()
        except _Unalike:
            joined = None
        _torch.sort_topologically(seed.graph)
        seed.graph.eliminate_dead_code()
        if joined is not None and seed in family:
            seed = joined
    return seed


def _slices(large: Collection[Node]) -> Iterator[tuple[Family, Axis, Node | None]]:
    """Those that cover a tensor from its start to its end."""
    for whole in large:
        for dim, size in enumerate(map(_torch.sizes.expression, shape_of(whole))):
            following: dict[Any, tuple[Node, Any]] = {}
            for part in (user for user in whole.users if user.target is aten.slice.Tensor):
                found = map_from(part, whole, Axis(dim))
                for cut in found.result.cuts if found and found.result else ():
                    if isinstance(cut, Slice) and cut.step == 1:
                        following[cut.start] = part, cut.start + cut.length
            family, end = list[Node](), 0
            while end in following:
                part, end = following[end]
                family.append(part)
            if family[1:] and end == size:
                yield tuple(family), Axis(dim), whole


def _matmuls(seed: Node) -> Iterator[tuple[Family, Axis, Node | None]]:
    if seed.target not in (aten.mm.default, aten.addmm.default):
        return
    late = gradient_nodes(seed.graph)
    others = (n for n in calls_of(seed.graph, seed.target) if (n in late) == (seed in late))
    family = tuple(sorted(n for n in others if n.users and is_same(n.args[-1], seed.args[-1])))
    if family[1:]:
        yield family, Axis(0), None
        # Rows that are seen as a batch of sequences are joined along the sequence.
        for view in (n for n in seed.users if n in RESHAPES and len(shape_of(n)) == 3):
            yield family, Axis(0, _torch.sizes.expression(shape_of(view)[0])), None


class _Join:
    def __init__(self, pieces: Family, axis: Axis, whole: Node | None) -> None:
        self._pieces, self._axis, self._whole = pieces, axis, whole
        self._least = max(map(elements_of, pieces)) / config.NARROWING
        self._late = gradient_nodes(pieces[0].graph)
        self._following = set(reachable(pieces, data_users))
        sizes = (_torch.sizes.expression(shape_of(node)[axis.dim]) for node in pieces)
        self._lengths = [_torch.sizes.quotient(size, axis.outer) for size in sizes]
        if None in self._lengths:
            raise _Unalike
        self._made: dict[tuple[Family, Axis], Node] = {(pieces, axis): whole} if whole else {}

    def apply(self) -> Node:
        """Nothing is replaced until all is known to join."""
        replaced: dict[Node, Node] = {}
        summed: dict[Family, Node] = {}
        pending = [(self._pieces, self._axis)]
        for family, axis in pending:
            for users in _zipped([sorted(data_users(node)) for node in family]):
                if self._puts_back(users, family, axis):
                    is_cat = users[0].target is aten.cat.default
                    summed[users[: 1 if is_cat else None]] = self._joined(family, axis)
                    continue
                found = map_from(users[0], family[0], axis)
                if found is None or found.cuts or len(set(users)) < len(users):
                    raise _Unalike
                if found.result is None and found.combine is Combine.SUM and meet_in_a_sum(users):
                    summed[users] = self._applied(users, found)
                elif found.result is None:
                    replaced |= self._reduced_apart(users, family, axis)
                elif self._is_large(users) or tensor_of(users[0]) is None:
                    pending += [] if (users, found.result) in pending else [(users, found.result)]
                else:
                    replaced |= self._apart(users, self._joined(users, found.result), found.result)
        joined = self._joined(self._pieces, self._axis)
        for (first, *others), total in summed.items():
            replaced[first] = laid_out_as(Builder(first), total, first)
            for term in map(last_before_sum, others):
                (add,) = term.users
                add.replace_all_uses_with(add.args[add.args[0] is term])  # type: ignore[arg-type]
                add.graph.erase_node(add)
        for old, new in replaced.items():
            old.replace_all_uses_with(new)
        return joined

    def _is_large(self, family: Family) -> bool:
        return max(map(elements_of, family)) > self._least

    def _puts_back(self, users: Family, family: Family, axis: Axis) -> bool:
        """Whether they lay the pieces side by side, as the gradient of slices does."""
        if users[0].target is aten.cat.default and len(set(users)) == 1:
            is_along = axis.outer == 1 and dimensions_of(users[0]) == [axis.dim]
            return is_along and tuple(arguments(users[0])["tensors"]) == family
        pairs = zip(users, family, self._pieces, strict=True)
        return (
            axis == self._axis
            and self._whole is not None
            and all(
                user.target is aten.slice_scatter.default
                and has_shape(user, shape_of(self._whole))
                and is_zero(user.args[0])
                and user.args[1] is part
                and is_same([*arguments(user).values()][2:], [*arguments(piece).values()][1:])
                for user, part, piece in pairs
            )
            and meet_in_a_sum(users)
        )

    def _joined(self, family: Family, axis: Axis) -> Node:
        if (family, axis) not in self._made:
            self._check_shapes(family, axis)
            is_large = self._is_large(family)
            operands = data_operands(family[0])
            is_own = (
                is_large
                or family[0] in self._following
                or self._is_large(tuple(operands or family))
            )
            found = map_to(family[0], axis) if is_own and are_alike(family) else None
            if found and not found.cuts:
                self._made[family, axis] = self._applied(family, found)
            elif is_large and any(node in self._following for node in family):
                raise _Unalike
            else:
                self._made[family, axis] = self._concatenated(family, axis)
        return self._made[family, axis]

    def _check_shapes(self, family: Family, axis: Axis) -> None:
        """They may differ only in their lengths along the axis."""
        for node, length in zip(family, self._lengths, strict=True):
            wanted = list(map(_torch.sizes.expression, shape_of(family[0])))
            wanted[axis.dim] = axis.outer * length * axis.inner
            sizes = list(map(_torch.sizes.expression, shape_of(node)))
            if len(sizes) != len(wanted) or set(map(_torch.sizes.quotient, sizes, wanted)) != {1}:
                raise _Unalike

    def _applied(self, family: Family, found: AxisMap) -> Node:
        if not are_alike(family):
            raise _Unalike
        build, first = Builder(max(family), origin=parts_of(family[0])[0]), family[0]
        operands = {each[0]: each for each in _zipped([operands_in_order(node) for node in family])}

        def value(operand: Node) -> Node:
            group = operands[operand]
            if operand in found.operands:
                return self._joined(group, found.operands[operand])
            if all(is_same(operand, other) for other in group):
                return operand
            if not (found.result and (first in POINTWISE or op_name(first) == "expand")):
                raise _Unalike
            return self._concatenated(group, found.result, like=family)

        return resized(build, first, found.result, build.lengths([sum(self._lengths)])[0], value)

    def _concatenated(self, family: Family, axis: Axis, like: Family = ()) -> Node:
        """With `like`, each is first broadcast along the axis as that piece's result is."""
        # A piece that needs an earlier one's result cannot run beside it.
        is_fed_back = any(n in self._following and n not in self._late for n in family)
        if is_fed_back or family != tuple(tensor_nodes(family)):
            raise _Unalike
        build, parts = Builder(max(self._pieces), origin=family[0]), []
        for index, (node, length) in enumerate(zip(family, self._lengths, strict=True)):
            if like:
                shape = [*[1] * (len(shape_of(like[0])) - len(shape_of(node))), *shape_of(node)]
                shape[axis.dim] = shape_of(like[index])[axis.dim]
                node = build.call(aten.expand.default, node, build.lengths(shape))
            apart = shape_with(build, node, axis, *build.lengths([length]), is_apart=True)
            parts.append(build.reshape(node, apart))
        shape = shape_with(build, node, axis, *build.lengths([sum(self._lengths)]))
        return build.reshape(build.call(aten.cat.default, parts, axis.dim + 1), shape)

    def _apart(self, family: Family, joined: Node, axis: Axis) -> dict[Node, Node]:
        found = {}
        for index, node in enumerate(family):
            cut = Slice(sum(self._lengths[:index]), 1, self._lengths[index], sum(self._lengths))
            part = with_cuts(build := Builder(node), joined, axis._replace(cuts=(cut,)))
            # A reduction's rows are not yet its result.
            found[node] = copied_as(build, part, node) if has_shape(part, shape_of(node)) else part
        return found

    def _reduced_apart(self, users: Family, family: Family, axis: Axis) -> dict[Node, Node]:
        """Each piece's own sum or mean, from those of the joined rows."""
        dims = [dim for dim in dimensions_of(users[0]) if dim != axis.dim]
        if op_name(users[0]) not in ("sum", "mean") or not (dims and are_alike(users)):
            raise _Unalike
        op = aten.sum.dim_IntList if op_name(users[0]) == "sum" else aten.mean.dim
        dtype = value_of(users[0]).dtype
        rows = Builder(max(users)).call(
            op, self._joined(family, axis), dims, True, dtype=sum_dtype(dtype)
        )
        found = {}
        for node, part in self._apart(users, rows, axis).items():
            build = Builder(node)
            total = build.call(op, part, dimensions_of(node), arguments(node).get("keepdim", False))
            found[node] = build.cast(total, dtype)
        return found


def _zipped(rows: Sequence[Sequence[Node]]) -> list[Family]:
    if len(set(map(len, rows))) > 1:
        raise _Unalike
    return list(zip(*rows, strict=True))
