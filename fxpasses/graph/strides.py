"""Which views a tensor's strides allow. Symbolic sizes count at their example values."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .. import _torch
from .nodes import example_sizes

aten = torch.ops.aten

CHANNELS_LAST = (0, 2, 3, 1)
FALLIBLE_VIEWS = frozenset(
    {aten.view.default, aten._unsafe_view.default, aten.view_as_complex.default}
)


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
    return strides_forbid(
        example_sizes(tensor.shape), example_sizes(tensor.stride()), example_sizes(shape)
    )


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
    return 0 in size or all(
        size[d] == 1 or stride[d] == n for d, n in zip(order, inner, strict=True)
    )


def inverse_order(order: Sequence[int]) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]


def describe_layout(tensor: torch.Tensor) -> str:
    return f"shape {list(tensor.shape)} and strides {list(tensor.stride())}"
