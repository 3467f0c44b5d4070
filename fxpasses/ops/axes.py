"""Seeing a tensor as a matrix of rows by classes, and which operators work within each row."""

import enum
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .. import _torch
from ..graph.nodes import arguments, aten, is_mutable, is_operator
from ..graph.values import are_equal, has_shape, shape_of, tensor_nodes, tensors_in, value_of
from .registry import ALONG_ONE_AXIS, POINTWISE, RANDOM, RESHAPES, is_custom, op_name

TO_THE_END = 2**63 - 1


class Slice(NamedTuple):
    """A slice along the middle of rows that are seen as [outer, length, inner]."""

    outer: Any
    length: Any
    inner: Any
    start: Any
    stop: Any
    step: Any


class Layout(NamedTuple):
    classes: int | None  # Their dimension. With None, each element is a row.
    cuts: tuple[Slice, ...] = ()  # What leads from all rows to this tensor's.


class Use(NamedTuple):
    """A tensor as an operator reads it: broadcast to `shape`, which has `layout`."""

    node: Node
    layout: Layout
    shape: Sequence[Any]

    @property
    def is_broadcast(self) -> bool:
        """Whether several rows read the same elements."""
        return not are_equal(math.prod(shape_of(self.node)), math.prod(self.shape))

    @property
    def width(self) -> Any:
        return 1 if self.layout.classes is None else self.shape[self.layout.classes]


class Work(enum.Enum):
    """What an operator does to the matrix."""

    NOTHING = enum.auto()
    FILL = enum.auto()
    ELEMENTS = enum.auto()
    MERGE = enum.auto()  # It takes some rows from its second operand, and the rest from its first.
    PART = enum.auto()  # It takes one of several results.
    ALONG_CLASSES = enum.auto()


class Reading(NamedTuple):
    work: Work
    uses: list[Use]


def whole(node: Node, layout: Layout) -> Use:
    return Use(node, layout, shape_of(node))


def reading(node: Node, layout: Layout) -> Reading | None:
    """How `node` reads its operands if its result has `layout`. None if it would mix rows."""
    if node.target is operator.getitem:
        return Reading(Work.PART, [whole(node.all_input_nodes[0], layout)])
    if not is_operator(node) or node in RANDOM or not tensors_in([node]):
        return None
    devices = {t.device for t in tensors_in([node, *node.all_input_nodes]) if t.ndim}
    others = _along_classes if node in ALONG_ONE_AXIS else _pointwise if node in POINTWISE else None
    rule = RULES.get(op_name(node), others)
    is_known = len(devices) <= 1 and not (is_custom(node) or is_mutable(node))
    return rule(node, layout) if rule and is_known else None


def possible_layouts(node: Node, operands: Layout) -> list[Layout]:
    """Those that the result could have, given that of one operand."""
    dims = (dim for dim, size in enumerate(shape_of(node)) if not are_equal(size, 1))
    found = []
    for dim in (None, *dims):
        found.append(Layout(dim, operands.cuts))
        if node.target is aten.slice.Tensor:
            found.append(Layout(dim, (*operands.cuts, _cut(node, dim))))
        elif node.target is aten.slice_scatter.default:
            found.append(Layout(dim, operands.cuts[:-1]))
    return found


def dimension_of(node: Node) -> int | None:
    """The one dimension along which `node` works."""
    source, dims = shape_of(node.all_input_nodes[0]), arguments(node).get("dim")
    dims = dims if isinstance(dims, list | tuple) else [dims]
    return dims[0] % len(source) if source and len(dims) == 1 and dims[0] is not None else None


def _cut(node: Node, classes: int | None) -> Slice:
    call: Any = torch.fx.map_arg(arguments(node), value_of)
    shape = [1 if i == classes else n for i, n in enumerate(shape_of(node.all_input_nodes[0]))]
    dim, start, stop = call["dim"] % len(shape), call["start"], call["end"]
    sizes = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
    bounds = 0 if start is None else start, TO_THE_END if stop is None else stop, call["step"]
    return Slice(*map(_torch.sizes.expression, (*sizes, *bounds)))


def _along(node: Node, dim: int, cuts: tuple[Slice, ...]) -> Use:
    return whole(node, Layout(None if are_equal(shape_of(node)[dim], 1) else dim, cuts))


def _pointwise(node: Node, layout: Layout) -> Reading:
    result, uses = shape_of(node), []
    for operand in tensor_nodes(node.all_input_nodes):
        own = [*[1] * (len(result) - len(shape_of(operand))), *shape_of(operand)]
        shape = [own[dim] if dim == layout.classes else size for dim, size in enumerate(result)]
        has_classes = layout.classes is not None and not are_equal(own[layout.classes], 1)
        uses.append(Use(operand, layout if has_classes else layout._replace(classes=None), shape))
    return Reading(Work.ELEMENTS, uses)


def _same(node: Node, layout: Layout) -> Reading:
    return Reading(Work.NOTHING, _pointwise(node, layout).uses)


def _reshape(node: Node, layout: Layout) -> Reading | None:
    source, result = node.all_input_nodes[0], shape_of(node)
    if value_of(source).dtype != value_of(node).dtype:
        return None
    if layout.classes is None:
        return Reading(Work.NOTHING, [whole(source, layout)])
    shape, before = shape_of(source), math.prod(result[: layout.classes])
    for dim, size in enumerate(shape):
        if are_equal(size, result[layout.classes]) and are_equal(math.prod(shape[:dim]), before):
            return Reading(Work.NOTHING, [_along(source, dim, layout.cuts)])
    return None


def _permute(node: Node, layout: Layout) -> Reading | None:
    source = node.all_input_nodes[0]
    order = [dim % len(shape_of(source)) for dim in arguments(node)["dims"]]
    classes = None if layout.classes is None else order[layout.classes]
    rows = [dim for dim in order if dim != classes and not are_equal(shape_of(source)[dim], 1)]
    use = whole(source, layout._replace(classes=classes))
    return Reading(Work.NOTHING, [use]) if rows == sorted(rows) else None


def _slice(node: Node, layout: Layout) -> Reading | None:
    source, dim = node.all_input_nodes[0], dimension_of(node)
    if has_shape(source, shape_of(node)):
        return Reading(Work.NOTHING, [whole(source, layout)])
    if dim != layout.classes and layout.cuts[-1:] == (_cut(node, layout.classes),):
        return Reading(Work.NOTHING, [whole(source, layout._replace(cuts=layout.cuts[:-1]))])
    return _along_classes(node, layout)


def _slice_scatter(node: Node, layout: Layout) -> Reading | None:
    base, part = node.args[:2]
    assert isinstance(base, Node) and isinstance(part, Node)
    if has_shape(part, shape_of(node)):
        return Reading(Work.NOTHING, [whole(part, layout)])
    if dimension_of(node) == layout.classes:
        return _along_classes(node, layout)
    cut = layout._replace(cuts=(*layout.cuts, _cut(node, layout.classes)))
    return Reading(Work.MERGE, [whole(base, layout), whole(part, cut)])


def _along_classes(node: Node, layout: Layout, dim: int | None = None) -> Reading | None:
    dim, operands = dimension_of(node) if dim is None else dim, tensor_nodes(node.all_input_nodes)
    if dim is None or len(operands) != len(node.all_input_nodes):
        return None
    result = list(shape_of(node))
    if len(result) < len(shape_of(operands[0])):
        result.insert(dim, 1)
        is_right = layout.classes is None
    else:
        is_right = layout.classes == (None if are_equal(result[dim], 1) else dim)
    has_same_rows = all(
        len(shape) == len(result)
        and all(i == dim or are_equal(n, result[i]) for i, n in enumerate(shape))
        for shape in map(shape_of, operands)
    )
    uses = [_along(operand, dim, layout.cuts) for operand in operands]
    return Reading(Work.ALONG_CLASSES, uses) if is_right and has_same_rows else None


def _pad(node: Node, layout: Layout) -> Reading | None:
    is_of_last = not any(arguments(node)["pad"][2:])
    return _along_classes(node, layout, len(shape_of(node)) - 1) if is_of_last else None


# By name, for the operators that the registry does not list as pointwise or along one axis.
RULES: dict[str, Callable[[Node, Layout], Reading | None]] = {
    **dict.fromkeys(("alias", "clone", "detach", "expand"), _same),
    **dict.fromkeys((*RESHAPES.names, "squeeze", "unsqueeze"), _reshape),
    "full": lambda node, _: None if isinstance(node.args[1], Node) else Reading(Work.FILL, []),
    "permute": _permute,
    "slice": _slice,
    "slice_scatter": _slice_scatter,
    "constant_pad_nd": _pad,
}
