"""What a loop does to one tile, as a graph of matrices, and how a tensor becomes such a matrix."""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from ... import _torch
from ...graph.builder import Builder, refresh_value
from ...graph.describe import dtype_name
from ...graph.nodes import arguments, aten, inputs_of, torch_name
from ...graph.strides import inverse_order
from ...graph.values import are_equal, elements_of, shape_of, tensor_of, value_of
from ...liveness.estimate import estimate_forward
from ...ops.axes import Layout, Reading, Use, Work, reading, whole
from ...runtime.tile_loop import Columns
from .regions import Loop, Refusal, Regions

# An input of the body: a tensor of the graph, the rows that a slice keeps, or a length.
Input = Use | Layout | Node


class Body:
    """A value in it is [rows, width], or has a size of 1 where it is broadcast.

    Each loop rounds the logits in its own way, so it works out their maxima and thresholds anew.
    Only one that is to go `by_classes`, and so sees no whole row, takes an earlier loop's maxima.
    """

    def __init__(
        self, loop: Loop, regions: Regions, *, by_classes: bool, fuses: bool = True
    ) -> None:
        self._loop, self._regions, self.graph = loop, regions, Graph()
        self.by_classes, self._fuses = by_classes, fuses
        self._own = regions.thresholds if by_classes else regions.thresholds | regions.maxima
        self.heads = sorted(loop.heads)
        self._blocks = {n: self.graph.placeholder(f"logits{i}") for i, n in enumerate(self.heads)}
        self._values: dict[Hashable, Node] = {}
        self.inputs: list[Input] = []
        # Whether each class can be done without the others.
        self.is_elementwise = not loop.results
        self.buffers = [self._columns(head) for head in self.heads]
        self.results = [self._columns(node) for node in loop.results]
        self.buffer_of: dict[Node, int] = {}  # By tail.
        values = [self._member(node) for node in loop.results]
        self._write(values, self._fill_buffers())

    def temporaries(self, inputs: Sequence[torch.Tensor]) -> int:
        """The bytes that it will allocate for each element of the logits."""
        logits, widths = value_of(self.heads[0]), [shape_of(head)[1] for head in self.heads]
        with logits.fake_mode:
            buffers, results = (
                [logits.new_empty((logits.size(0), n.width(widths)), dtype=n.dtype) for n in group]
                for group in (self.buffers, self.results)
            )
            examples = iter([*buffers, *inputs, *results])
            for node in self.graph.nodes:
                if node.op == "placeholder":
                    node.meta["val"] = next(examples)
                elif node.op == "call_function":
                    refresh_value(node)
        live = estimate_forward(self.graph, fuses=self._fuses)
        return round(live.peak / elements_of(self.heads[0]))

    def _fill_buffers(self) -> dict[int, Node]:
        """A tail's wide operand takes the place of a head's result, where there is one to spare."""
        filled: dict[int, Node] = {}
        for node, tail in self._loop.tails.items():
            value, kind = self._member(tail.wide), self._columns(tail.wide)
            same = (i for i, known in filled.items() if known is value)
            spare = (i for i, other in enumerate(self.buffers) if i not in filled and other == kind)
            index = next(same, next(spare, len(self.buffers)))
            self.buffers += [kind] if index == len(self.buffers) else []
            filled[index], self.buffer_of[node] = value, index
        return filled

    def _write(self, values: list[Node], filled: dict[int, Node]) -> None:
        graph, buffers = self.graph, list(self._blocks.values())
        for index in range(len(buffers), len(self.buffers)):
            with graph.inserting_after(buffers[-1]):
                buffers.append(graph.placeholder(f"gradient{index}"))
        writes = [(self._placeholder("result"), value) for value in values]
        for index, value in filled.items():
            # Without the copy, a head's result could be overwritten before it is read.
            copy = graph.call_function(aten.clone.default, (value,)) if value in buffers else value
            writes.append((buffers[index], copy))
        for target, value in writes:
            graph.call_function(aten.copy_.default, (target, value))
        graph.output(())

    def _placeholder(self, name: str) -> Node:
        others = inputs_of(self.graph)
        with self.graph.inserting_after(others[-1]):
            return self.graph.placeholder(f"{name}{len(others)}")

    def _columns(self, node: Node) -> Columns:
        width = whole(node, self._regions.members[node].layout).width
        return Columns(dtype_name(value_of(node).dtype), *self._width(width, node))

    def _width(self, width: Any, node: Node) -> tuple[int | None, int]:
        same = (i for i, head in enumerate(self.heads) if are_equal(shape_of(head)[1], width))
        head = next(same, None)
        if head is None and not isinstance(width, int):
            raise Refusal(self.heads, node, "a number of classes that varies is not the head's")
        return (head, 0) if head is not None else (None, width)

    def _member(self, node: Node) -> Node:
        return self._value(whole(node, self._regions.members[node].layout))

    def _value(self, use: Use) -> Node:
        node, regions = use.node, self._regions
        if node in self._blocks and regions.has(use):
            return self._blocks[node]
        found = None
        if regions.has(use):
            member = regions.members[node]
            use = whole(node, member.layout)
            is_own = node in self._own and member.heads <= self._loop.heads
            if member.is_wide or member.stage == self._loop.stage or is_own:
                found = reading(node, member.layout)
        elif regions.is_wide(use.width) and not (use.is_broadcast or is_shared(use)):
            # Such as the one-hot rows of a gradient, which the labels make and no head.
            found = reading(node, use.layout) if len(use.shape) == len(shape_of(node)) else None
            found = found if found and found.work not in (Work.ALONG_CLASSES, Work.PART) else None
        elif not (self._fuses or self.by_classes or use.is_broadcast):
            # The sums of such rows too, or without generated code the rows would exist whole.
            found = reading(node, use.layout) if len(use.shape) == len(shape_of(node)) else None
            is_sum = found and found.work is Work.ALONG_CLASSES and torch_name(node) == "sum"
            found = found if found and is_sum and all(map(self._is_spread, found.uses)) else None
        key = node, use.layout, tuple(map(_torch.sizes.expression, use.shape))
        if key not in self._values:
            self._values[key] = self._computed(use, found) if found else self._input(use)
        return self._values[key]

    def _is_spread(self, use: Use) -> bool:
        """Whether it is as wide as a head, and made from rows' and classes' values alone."""
        is_wide = any(are_equal(shape_of(head)[1], use.width) for head in self.heads)
        found = is_wide and use.node not in self._regions.members and reading(use.node, use.layout)
        if not found or found.work not in (Work.ELEMENTS, Work.NOTHING, Work.FILL):
            return False
        wide = (n for n in found.uses if n.layout.classes is not None and not is_shared(n))
        return all(map(self._is_spread, wide))

    def _input(self, given: Input) -> Node:
        self.inputs.append(given)
        return self._placeholder("given")

    def _computed(self, use: Use, found: Reading) -> Node:
        node, call = use.node, self.graph.call_function
        operands = {each.node: self._value(each) for each in found.uses}
        values, op = list(operands.values()), node.target
        match found.work:
            case Work.NOTHING:
                return values[0]
            case Work.PART:
                return call(operator.getitem, (values[0], node.args[1]))
            case Work.FILL:
                like = {"dtype": value_of(node).dtype, "device": value_of(node).device}
                return call(aten.full.default, ([1, 1], node.args[1]), like)
            case Work.MERGE:
                return call(aten.where.self, (self._input(found.uses[1].layout), *values[::-1]))
            case Work.ALONG_CLASSES:
                self.is_elementwise = False
                spread = {n.node: self._spread(operands[n.node], n) for n in found.uses}
                return call(op, *_along_second(node, spread.__getitem__))  # type: ignore[arg-type]
        lengths = {n: self._input(n) for n in node.all_input_nodes if tensor_of(n) is None}
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), (operands | lengths).__getitem__)
        # A length comes as a tensor, for which the operator has another overload.
        return call(op.overloadpacket if lengths else op, args, kwargs)  # type: ignore[union-attr, arg-type]

    def _spread(self, value: Node, use: Use) -> Node:
        call, blocks = self.graph.call_function, list(self._blocks.values())
        head, width = self._width(use.width, use.node)
        columns = width if head is None else call(aten.sym_size.int, (blocks[head], 1))
        rows = call(aten.sym_size.int, (blocks[0], 0))
        return call(aten.expand.default, (value, [rows, columns]))


def _along_second(node: Node, value: Callable[[Node], Node]) -> tuple[Any, Any]:
    """The call's arguments, for matrices."""
    call: Any = dict(torch.fx.map_arg(arguments(node), value))
    if "dim" in call:
        call["dim"] = [1] if isinstance(call["dim"], list | tuple) else 1
    call |= {"keepdim": True} if "keepdim" in call else {}
    call |= {"pad": call["pad"][:2]} if "pad" in call else {}
    parameters = _torch.operators.schema(node.target).arguments
    args = tuple(call.pop(each.name) for each in parameters if not each.kwarg_only)
    return args, call


def is_shared(use: Use) -> bool:
    """Whether all rows read the same."""
    return are_equal(math.prod(shape_of(use.node)), use.width)


def as_matrix(build: Builder, use: Use, fill: int = 1) -> Node:
    """A row that was sliced off gets `fill`. What a loop makes of it is never read."""
    node, like = use.node, value_of(use.node)
    if is_shared(use):
        return build.reshape(node, build.lengths([1, use.width]))
    if use.is_broadcast or like.ndim < len(use.shape):
        node = build.call(aten.expand.default, node, build.lengths(use.shape))
    node, (width,) = build.permute(node, _classes_last(use)), build.lengths([use.width])
    rows = math.prod(size for dim, size in enumerate(use.shape) if dim != use.layout.classes)
    for cut in reversed(use.layout.cuts):
        outer, length, inner, *bounds = build.lengths(cut)
        base = build.full([outer, length, inner, width], fill, like.dtype)
        node = build.reshape(node, [outer, -1, inner, width])
        node = build.call(aten.slice_scatter.default, base, node, 1, *bounds)
        rows = cut.outer * cut.length * cut.inner
    return build.reshape(node, [*build.lengths([rows]), width])


def from_matrix(build: Builder, node: Node, use: Use) -> Node:
    for cut in use.layout.cuts:
        outer, length, inner, *bounds = build.lengths(cut)
        node = build.reshape(node, [outer, length, inner, *build.lengths([use.width])])
        node = build.call(aten.slice.Tensor, node, 1, *bounds)
    order = _classes_last(use)
    node = build.reshape(node, build.lengths([use.shape[dim] for dim in order]))
    return build.contiguous(build.permute(node, inverse_order(order)))


def _classes_last(use: Use) -> list[int]:
    return sorted(range(len(use.shape)), key=lambda dim: dim == use.layout.classes)
