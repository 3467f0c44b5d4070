"""Which views a tensor's strides allow, in each spelling. A symbol counts at its example."""

import math
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .. import _torch
from .nodes import aten, is_operator, reads_only_metadata, torch_name
from .values import example_sizes, tensor_of, value_of

CHANNELS_LAST = (0, 2, 3, 1)
FALLIBLE_VIEWS = {aten.view.default, aten._unsafe_view.default, aten.view_as_complex.default}


def strides_forbid(size: Sequence[int], stride: Sequence[int], shape: Sequence[int]) -> bool:
    """Whether a view as `shape` fails for its strides alone; a wrong shape is not our fault."""
    numel = math.prod(size)
    known = math.prod(length for length in shape if length != -1)
    if numel == 0 or known <= 0 or list(shape).count(-1) > 1:
        return False
    full = [numel // known if length == -1 else length for length in shape]
    return math.prod(full) == numel and _torch.compute_view_strides(size, stride, full) is None


def forbids_view(tensor: torch.Tensor, shape: Sequence[Any]) -> bool:
    if tensor.layout != torch.strided or tensor.is_nested:
        return False
    return strides_forbid(*map(example_sizes, (tensor.shape, tensor.stride(), shape)))


def forbids_complex_view(tensor: torch.Tensor) -> bool:
    """Whether `view_as_complex` fails because the pairs are not aligned neighbours."""
    size, stride = example_sizes(tensor.shape), example_sizes(tensor.stride())
    if not size or size[-1] != 2:
        return False
    starts = (*stride[:-1], _torch.sizes.example_size(tensor.storage_offset()))
    return stride[-1] != 1 or any(step % 2 for step in starts)


def forbidden_view(op: Any, args: Sequence[Any]) -> str | None:
    """If the call is a view that the strides forbid, what it asks for."""
    if op in (aten.view.default, aten._unsafe_view.default, aten.view_copy.default):
        return f"a view as {list(args[1])}" if forbids_view(*args) else None
    if op is aten.view_as_complex.default and forbids_complex_view(*args):
        return "view_as_complex"
    return None


def view_fails(name: str | None, value: torch.Tensor, rest: Sequence[Any]) -> bool:
    """Whether the view of this name may fail, or differ, for the strides of `value`."""
    if name in ("view", "_unsafe_view", "reshape") and isinstance(rest[0], Sequence):
        return forbids_view(value, rest[0])
    if name == "view_as_complex":
        return forbids_complex_view(value)
    return name in ("as_strided", "view")


def merges_dimensions(tensor: torch.Tensor, shape: Sequence[Any]) -> bool:
    """Whether any strides could forbid this view."""
    size = example_sizes(tensor.shape)
    gapped = [math.prod(length + 1 for length in size[dim + 1 :]) for dim in range(len(size))]
    return strides_forbid(size, gapped, example_sizes(shape))


def may_overlap(tensor: torch.Tensor) -> bool:
    """Whether two elements may share an address, as they do after `expand` or `unfold`."""
    reach = 0
    steps = zip(example_sizes(tensor.stride()), example_sizes(tensor.shape), strict=True)
    for stride, length in sorted(steps):
        if length > 1 and stride <= reach:
            return True
        reach += stride * (length - 1)
    return False


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The dimensions from outermost to innermost."""
    stride = example_sizes(tensor.stride())
    return sorted(range(tensor.ndim), key=lambda dim: -stride[dim])


def is_dense_in(tensor: torch.Tensor, order: Sequence[int]) -> bool:
    """Whether the tensor would be contiguous with its dimensions in `order`."""
    size, stride = example_sizes(tensor.shape), example_sizes(tensor.stride())
    inner = (math.prod(size[dim] for dim in order[i + 1 :]) for i in range(len(order)))
    pairs = zip(order, inner, strict=True)
    return 0 in size or all(size[dim] == 1 or stride[dim] == n for dim, n in pairs)


def inverse_order(order: Sequence[int]) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]


def describe_layout(tensor: torch.Tensor) -> str:
    return f"shape {list(tensor.shape)} and strides {list(tensor.stride())}"


def aligned(length: int, step: int) -> int:
    return -(-length // step) * step


class ViewCall(NamedTuple):
    node: Node
    base: Node
    shape: Any  # A list of lengths, or one node that holds them. None with `like`.
    like: Node | None = None  # The second operand of `view_as`.

    def example_shape(self) -> Sequence[Any] | None:
        if self.like is not None:
            other = tensor_of(self.like)
            return None if other is None else other.shape
        shape = torch.fx.map_arg(self.shape, value_of)
        known = isinstance(shape, Sequence) and all(length is not None for length in shape)
        return shape if known else None


def as_view_call(node: Node, also: Collection[str] = ()) -> ViewCall | None:
    """`node` as a view to another shape. A call that may be `view(dtype)` is not one."""
    name = torch_name(node)
    if name not in ("view", "view_as", *also) or not node.args:
        return None
    base, *rest = (*node.args, *node.kwargs.values())
    if not isinstance(base, Node) or not rest:
        return None
    first = rest[0]
    if name == "view_as":
        return ViewCall(node, base, None, first) if isinstance(first, Node) else None
    if len(rest) > 1 or isinstance(first, int):
        return ViewCall(node, base, rest)
    if isinstance(first, Sequence):
        return ViewCall(node, base, list(first))
    if not isinstance(first, Node) or "dtype" in node.kwargs:
        return None
    if _is_one_length(first):
        return ViewCall(node, base, [first])
    is_shape = name != "view" or is_operator(node) or "size" in node.kwargs or _is_shape(first)
    return ViewCall(node, base, first) if is_shape else None


def _is_one_length(node: Node) -> bool:
    name = torch_name(node)
    asks_one = name == "numel" or (name == "size" and len(node.args) + len(node.kwargs) == 2)
    return asks_one or isinstance(value_of(node), int | torch.SymInt)


def _is_shape(node: object) -> bool:
    """Whether an untyped node surely holds a sequence of lengths."""
    if isinstance(value_of(node), Sequence) or not isinstance(node, Node):
        return isinstance(value_of(node), Sequence)
    if node.target is getattr:
        return node.args[1] == "shape"
    if node.target is operator.getitem:
        return isinstance(node.args[1], slice)
    if node.target is operator.add:
        return any(map(_is_shape, node.args))
    return reads_only_metadata(node) and torch_name(node) == "size"


def is_forbidden(node: Node) -> bool:
    """Whether `node` is a view that its operand's example strides do not allow."""
    base = tensor_of(node.args[0]) if node.args else None
    if base is None:
        return False
    if torch_name(node) == "view_as_complex":
        return forbids_complex_view(base)
    view = as_view_call(node, also=("_unsafe_view",))
    shape = view and view.example_shape()
    return shape is not None and forbids_view(base, shape)
