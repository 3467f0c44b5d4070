"""PyTorch's fused attention on one tile, with its log-sum-exp and apart from autograd."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import config
from ...graph.nodes import aten
from ...graph.strides import aligned
from ...graph.values import are_equal, example_sizes

WIDTH_STEP = 8  # A GPU's kernels read this many elements at once.
WIDEST_HEAD = 256
# Flash attention has no backward for these widths on some cards.
UNTRAINED_WIDTHS = range(193, 225)
EFFICIENT_ROWS = 32  # That kernel pads its log-sum-exp to a multiple.


class Operands(NamedTuple):
    """Several of the query's heads may share one of the key's."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    is_causal: bool
    scale: float | None


def lacks_kernel(query: Tensor, value: Tensor, dtype: torch.dtype) -> str | None:
    """Why no fused kernel would take these, if none would."""
    width, cuda = query.size(-1), torch.backends.cuda
    if not are_equal(width, value.size(-1)):
        return "its values differ from its keys in width"
    if query.is_cpu:
        return None if cuda.flash_sdp_enabled() else "the fused kernel is turned off"
    if not (query.is_meta or (query.is_cuda and torch.version.cuda)):
        return "only a CPU's and CUDA's kernels are known"
    if not cuda.mem_efficient_sdp_enabled():
        return "the fused kernel is turned off"
    is_native = query.is_meta or dtype != torch.bfloat16 or _has_bfloat16(query.device)
    is_known = (
        is_native and dtype != torch.float64 and isinstance(width, int) and width <= WIDEST_HEAD
    )
    return None if is_known and not width % WIDTH_STEP else "no fused kernel takes its heads"


def _has_bfloat16(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def is_readable(tensor: Tensor) -> bool:
    """Whether the kernels can read it where it lies."""
    *strides, last = example_sizes([tensor.storage_offset(), *tensor.stride()])
    return last == 1 and (tensor.is_cpu or not any(stride % WIDTH_STEP for stride in strides))


def as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    *others, keys = mask.shape
    bias = mask.new_empty(*others, aligned(keys, config.BIAS_ALIGNMENT), dtype=dtype)[..., :keys]
    if mask.dtype != torch.bool:
        return bias.copy_(mask)
    return torch.where(mask, bias.new_zeros(()), bias.new_full((), -math.inf), out=bias)


def fused_forward(call: Operands) -> tuple[Tensor, Tensor]:
    query, key, value, bias, is_causal, scale = call
    if query.is_cpu:
        kernel = aten._scaled_dot_product_flash_attention_for_cpu
        return kernel(query, key, value, 0.0, is_causal, attn_mask=bias, scale=scale)
    if _takes_flash(call):
        kernel = aten._scaled_dot_product_flash_attention
        return kernel(query, key, value, 0.0, is_causal, scale=scale)[:2]
    kernel = aten._scaled_dot_product_efficient_attention
    result, sums, *_ = kernel(*_for_each_head(call), True, 0.0, is_causal, scale=scale)
    return result, sums[..., : query.size(2)]


def fused_backward(
    call: Operands, gradient: Tensor, result: Tensor, sums: Tensor
) -> Sequence[Tensor]:
    """The gradients of the query, the key and the value."""
    query, key, value, bias, is_causal, scale = call
    given, rows = (gradient, query, key, value, result), query.size(2)
    if query.is_cpu:
        kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return kernel(*given, sums, 0.0, is_causal, attn_mask=bias, scale=scale)
    if _takes_flash(call):
        kernel, lengths = aten._scaled_dot_product_flash_attention_backward, (rows, key.size(2))
        unread = query.new_empty(2, dtype=torch.uint64)  # The state for dropout.
        others = None, None, *lengths, 0.0, is_causal, unread, unread
        return kernel(*given, sums.contiguous(), *others, scale=scale)
    padded = sums.new_full((*sums.shape[:2], aligned(rows, EFFICIENT_ROWS)), math.inf)
    padded[..., :rows] = sums
    unread, wanted = query.new_empty((), dtype=torch.int64), [True, True, True, False]
    # That kernel takes the result's layout for granted.
    settings = (
        result.transpose(1, 2).contiguous().transpose(1, 2),
        padded,
        unread,
        unread,
        0.0,
        wanted,
        is_causal,
    )
    kernel = aten._scaled_dot_product_efficient_attention_backward
    first, *shared, _ = kernel(gradient, *_for_each_head(call), *settings, scale=scale)
    if query.size(1) == key.size(1):
        return first, *shared
    return first, *(each.unflatten(1, (key.size(1), -1)).sum(2) for each in shared)


def _takes_flash(call: Operands) -> bool:
    if call.bias is not None or call.query.size(3) in UNTRAINED_WIDTHS:
        return False
    cuda = torch.backends.cuda
    return cuda.can_use_flash_attention(cuda.SDPAParams(*call[:3], None, 0.0, call.is_causal, True))


def _for_each_head(call: Operands) -> tuple[Tensor | None, ...]:
    """The query, key, value and bias, as the memory-efficient kernel takes them."""
    query, key, value, bias, *_ = call
    if (group := query.size(1) // key.size(1)) > 1:
        key, value = (each.repeat_interleave(group, 1) for each in (key, value))
    return query, key, value, None if bias is None else bias.expand(*query.shape[:3], -1)
