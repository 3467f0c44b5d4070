"""Seeing a tensor as a matrix of rows by classes, and which operators work within each row."""

import enum
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .. import _torch
from .nodes import arguments, is_operator, is_random, tensor_of, value_of
from .storage import tensors_in

aten = torch.ops.aten

END = 2**63 - 1


class Cut(NamedTuple):
    """A slice along the middle of rows that are seen as [outer, length, inner]."""

    outer: Any
    length: Any
    inner: Any
    start: Any
    stop: Any
    step: Any


class Layout(NamedTuple):
    classes: int | None  # Their dimension. With None, each element is a row.
    cuts: tuple[Cut, ...] = ()  # What leads from all rows to this tensor's.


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


def shape_of(node: Node) -> Sequence[Any]:
    return tensors_in([node])[0].shape


def are_equal(first: Any, second: Any) -> bool:
    return bool(_torch.statically_known_true(first == second))


def has_shape(node: Node, shape: Sequence[Any]) -> bool:
    if tensor_of(node) is None or len(shape_of(node)) != len(shape):
        return False
    return all(map(are_equal, shape_of(node), shape))


def whole(node: Node, layout: Layout) -> Use:
    return Use(node, layout, shape_of(node))


def reading(node: Node, layout: Layout) -> Reading | None:
    """How `node` reads its operands if its result has `layout`. None if it would mix rows."""
    if node.target is operator.getitem:
        return Reading(Work.PART, [whole(node.all_input_nodes[0], layout)])
    if not is_operator(node) or is_random(node) or not tensors_in([node]):
        return None
    devices = {t.device for t in tensors_in([node, *node.all_input_nodes]) if t.ndim}
    op: Any = node.target
    is_pointwise = torch.Tag.pointwise in op.tags and not _torch.operators.schema(op).is_mutable
    rule = RULES.get(op.overloadpacket.__name__, _pointwise if is_pointwise else None)
    is_known = op.namespace in ("aten", "prims") and len(devices) <= 1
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


def _cut(node: Node, classes: int | None) -> Cut:
    call: Any = torch.fx.map_arg(arguments(node), value_of)
    shape = [1 if i == classes else n for i, n in enumerate(shape_of(node.all_input_nodes[0]))]
    dim, start, stop = call["dim"] % len(shape), call["start"], call["end"]
    sizes = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
    bounds = 0 if start is None else start, END if stop is None else stop, call["step"]
    return Cut(*map(_torch.sizes.expression, (*sizes, *bounds)))


def _along(node: Node, dim: int, cuts: tuple[Cut, ...]) -> Use:
    return whole(node, Layout(None if are_equal(shape_of(node)[dim], 1) else dim, cuts))


def _tensors(node: Node) -> list[Node]:
    return [operand for operand in node.all_input_nodes if tensor_of(operand) is not None]


def _pointwise(node: Node, layout: Layout) -> Reading:
    result, uses = shape_of(node), []
    for operand in _tensors(node):
        own = [*[1] * (len(result) - len(shape_of(operand))), *shape_of(operand)]
        shape = [own[dim] if dim == layout.classes else size for dim, size in enumerate(result)]
        has_classes = layout.classes is not None and not are_equal(own[layout.classes], 1)
        uses.append(Use(operand, layout if has_classes else layout._replace(classes=None), shape))
    return Reading(Work.ELEMENTS, uses)


def _same(node: Node, layout: Layout) -> Reading:
    return Reading(Work.NOTHING, _pointwise(node, layout).uses)


def _fill(node: Node, layout: Layout) -> Reading | None:
    return None if isinstance(node.args[1], Node) else Reading(Work.FILL, [])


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
    dim, operands = dimension_of(node) if dim is None else dim, _tensors(node)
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


Rule = Callable[[Node, Layout], Reading | None]
# By an operator's name. Any other is row-wise only if it is tagged as pointwise.
RULES: dict[str, Rule] = {
    name: rule
    for rule, names in {
        _pointwise: "convert_element_type fma",
        _same: "alias clone detach expand",
        _fill: "full",
        _reshape: "view _unsafe_view reshape squeeze unsqueeze",
        _permute: "permute",
        _slice: "slice",
        _slice_scatter: "slice_scatter",
        _pad: "constant_pad_nd",
        _along_classes: """sum mean amax amin max min argmax argmin any prod var topk sort cumsum
            gather scatter scatter_add cat""",
    }.items()
    for name in names.split()
}
