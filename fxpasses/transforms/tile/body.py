"""What a loop does to one tile, as a graph of its own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from ... import _torch
from ...graph.builder import Builder
from ...graph.describe import dtype_name
from ...graph.nodes import arguments, aten, in_postorder
from ...graph.strides import may_overlap, memory_order
from ...graph.values import elements_of, example_sizes, is_symbolic, shape_of, tensors_in, value_of
from ...ops.axes import Axis, AxisMap, Picked, Slice
from ...ops.registry import GROUPED_MATMULS, POINTWISE, op_name
from ...planning.tiles.stretch import Loop, Stretch, Tile
from ...runtime.tiles.program import Operand, Size
from .resize import resized, shape_with, uncut


class BodyBuilder(Builder):
    """Each symbolic size is an input of the body. Its example values are for the whole axis."""

    def __init__(self, origin: Node) -> None:
        super().__init__(Graph().output(()), origin)
        self.graph = self.before.graph
        self.sizes: dict[Any, Node] = {}  # By expression.

    def placeholder(self, name: str, value: Any) -> Node:
        with self.graph.inserting_before(next(iter(self.graph.nodes))):
            node = self.graph.placeholder(name)
        node.target, node.meta["val"] = node.name, value
        return node

    def lengths(self, lengths: Sequence[Any]) -> list[Any]:
        terms = list(map(_torch.sizes.expression, lengths))
        for term in terms:
            if not (isinstance(term, int) or term in self.sizes):
                size = _torch.sizes.size_from(term, value_of(self.origin))
                self.sizes[term] = self.placeholder("size", _torch.sizes.example_size(size))
        return [self.sizes.get(term, term) for term in terms]

    def reshape(self, node: Node, lengths: Sequence[Any]) -> Node:
        """A tile's strides are not known yet."""
        return self.call(aten.reshape.default, node, list(lengths))


class Body:
    """`outer` adds what the body needs to the stretch's graph, such as a padded operand."""

    def __init__(self, loop: Loop, stretch: Stretch, outer: Builder) -> None:
        self.loop, self.stretch, self.outer = loop, stretch, outer
        self.build = BodyBuilder(outer.origin)
        self.length = self.build.placeholder("length", *example_sizes([stretch.length]))
        self.inputs: dict[Node, Operand] = {}  # By the body's placeholder, as are the next two.
        self.given: dict[Node, Node] = {}
        self.results: dict[Node, Operand] = {}
        self._values: dict[Tile, Any] = {}
        self._kept: dict[Axis, Node] = {}

    def value(self, tile: Tile) -> Any:
        def needs(each: Tile) -> list[Tile]:
            is_due = each in self.loop.computed and each not in self._values
            return [n for n in self.stretch.needs(each) if tensors_in([n.node])] if is_due else []

        for each in in_postorder([tile], needs):
            if each not in self._values:
                is_inside = each in self.loop.computed
                self._values[each] = self._computed(each) if is_inside else self._read(each)
        return self._values[tile]

    def operand(self, node: Node, found: AxisMap) -> Any:
        return self.value(Tile(node, found.operands.get(node)))

    def kept(self, axis: Axis, rank: int) -> Node:
        """True where the axis has not been cut away, for a tensor of this rank."""
        if (flat := axis._replace(dim=0)) not in self._kept:
            last = axis.cuts[-1]
            count = shape_of(last.indices)[0] if isinstance(last, Picked) else None
            count = axis.outer * last.length * axis.inner if isinstance(last, Slice) else count
            ones = self.outer.full(self.outer.lengths([count]), True, torch.bool)
            self._kept[flat] = self._input(uncut(self.outer, ones, flat, 0), flat)
        return self.build.reshape(self._kept[flat], [-1, *[1] * (rank - axis.dim - 1)])

    @functools.cached_property
    def start(self) -> Node:
        """The tile's first place along the axis."""
        places = self.outer.iota(*self.outer.lengths([self.stretch.length]))
        return self.build.call(aten.select.int, self._input(places, Axis(0)), 0, 0)

    def checked(self, index: Node) -> Node:
        """An index into the axis. No tile would notice one that is out of bounds."""
        places = self.outer.iota(*self.outer.lengths([self.stretch.length]))
        flat = self.outer.call(aten.gather.default, places, 0, self.outer.reshape(index, [-1]))
        return self._input(self.outer.reshape(flat, self.outer.lengths(shape_of(index))), None)

    def result(
        self, like: Any, axis: Axis | None, dtype: torch.dtype | None = None, start: Any = None
    ) -> Node:
        """A result of the loop, with the shape and layout that `like` would have with no cuts."""
        value, shape = value_of(like), list(value_of(like).shape)
        if axis is not None:
            length = axis.outer * _torch.sizes.expression(self.stretch.length) * axis.inner
            shape[axis.dim] = _torch.sizes.size_from(length, value)
        order = memory_order(value)
        with value.fake_mode:
            empty = torch.empty_permuted(
                shape, order, dtype=dtype or value.dtype, device=value.device
            )
        node, operand = self._placeholder("result", empty, axis)
        self.results[node] = operand._replace(order=order, start=start)
        return node

    def write(self, result: Node, value: Node) -> None:
        """At once, so that what the value reads can be freed or overwritten."""
        dims = range(value_of(result).ndim)
        lengths = [self.build.call(aten.sym_size.int, result, dim) for dim in dims]
        self.build.call(aten.copy_.default, result, self.build.reshape(value, lengths))

    def finish(self) -> Graph:
        graph, sizes = self.build.graph, self.build.sizes.values()
        for node in reversed([self.length, *sizes, *self.inputs, *self.results]):
            if node is not (first := next(iter(graph.nodes))):
                first.prepend(node)
        graph.eliminate_dead_code()
        return graph

    def _read(self, tile: Tile) -> Any:
        node, axis, value = *tile, value_of(tile.node)
        if isinstance(value, torch.SymInt | int):
            return self.build.lengths([value])[0]
        if op_name(node) in ("full", "scalar_tensor") and not (value.ndim or node.all_input_nodes):
            return self.build.call(node.target, *node.args, **node.kwargs)
        if is_symbolic(node):
            like = {"dtype": torch.float64, "device": value_of(self.outer.origin).device}
            node = self.outer.call(aten.scalar_tensor.default, node, **like)
        elif axis is not None:
            # No index is out of bounds at 0, and no logarithm infinite at 1.
            node = uncut(self.outer, node, axis, int(value.is_floating_point()))
        elif _is_strided(node):
            node = self.outer.with_fixed_strides(self.outer.contiguous(node))
        return self._input(node, axis)

    def _input(self, given: Node, axis: Axis | None) -> Node:
        node, operand = self._placeholder("given", value_of(given), axis)
        self.inputs[node], self.given[node] = operand, given
        if axis is None or axis.outer == 1:
            return node
        return self.build.reshape(node, shape_with(self.build, given, axis, self.length))

    def _placeholder(
        self, name: str, value: torch.Tensor, axis: Axis | None
    ) -> tuple[Node, Operand]:
        def sizes(given: Sequence[Any]) -> list[Size]:
            found, known = self.build.lengths(given), self.build.sizes.values()
            return [n if isinstance(n, int) else str(list(known).index(n)) for n in found]

        around = axis[1:3] if axis else (1, 1)
        varying = [not isinstance(_torch.sizes.expression(n), int) for n in value.stride()]
        is_on_host = value.device != value_of(self.outer.origin).device
        operand = Operand(
            dtype_name(value.dtype),
            sizes(value.shape),
            axis and axis.dim,
            sizes(around),
            varying,
            is_on_host,
        )
        with value.fake_mode:  # type: ignore[attr-defined]
            shape, strides = example_sizes(value.shape), example_sizes(value.stride())
            example = torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
            if axis is not None:
                outer = value_of(self.build.lengths([axis.outer])[0])
                example = example.view(
                    operand.tiled(shape, outer, shape[axis.dim] // max(1, outer))
                )
        return self.build.placeholder(name, example), operand

    def _computed(self, tile: Tile) -> Node:
        node, found, build = tile.node, self.stretch.map_of(tile), self.build
        assert found is not None
        if not found.cuts:
            return self.applied(node, found, lambda operand: self.operand(operand, found))
        (base, _), *parts = found.operands.items()
        result, dtype = self.operand(base, found), value_of(node).dtype
        for part, axis in parts:
            value = build.cast(self.operand(part, found), dtype)
            if "accumulate" in (call := arguments(node)) and call["accumulate"]:
                value = build.call(aten.add.Tensor, result, value)
            result = build.call(
                aten.where.self, self.kept(axis, value_of(node).ndim), value, result
            )
        return build.cast(result, dtype)

    def applied(self, node: Node, found: AxisMap, value: Callable[[Node], Any]) -> Node:
        if any(
            isinstance(value_of(n), torch.SymFloat | torch.SymBool) for n in node.all_input_nodes
        ):
            # The number comes as a tensor, for which the operator has another overload.
            args, kwargs = map_arg((node.args, node.kwargs), value)
            result = self.build.call(node.target.overloadpacket, *args, **kwargs)  # type: ignore[union-attr]
            return self.build.cast(result, value_of(node).dtype)
        ends = arguments(node)["offs"] if node in GROUPED_MATMULS else None

        def moved(operand: Node) -> Any:
            return self._inside(value(operand)) if operand is ends else value(operand)

        return resized(self.build, node, found.result, self.length, moved)

    def _inside(self, places: Node) -> Node:
        """Places along the axis as those of the tile, or as its edges."""
        moved = self.build.call(aten.sub.Tensor, places, self.start)
        inside = self.build.call(aten.clamp.default, moved, 0, self.length)
        return self.build.cast(inside, value_of(places).dtype)


def _is_strided(node: Node) -> bool:
    """Whether its last dimension has gaps, which would keep each tile's loops from vectorising."""
    value = value_of(node)
    has_gaps = example_sizes(value.stride())[-1:] > (1,) and example_sizes(value.shape)[-1] > 1
    is_broadcast = all(n in POINTWISE and elements_of(n) > elements_of(node) for n in node.users)
    return has_gaps and is_broadcast and not may_overlap(value)
