"""The operator that computes a linear head's cross-entropy, and its gradients, in chunks."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _torch

CHUNK_BYTES = 32 * 2**20
# Each chunk reads the whole weight, so very short ones would wait for memory.
FEWEST_ROWS = 128
MOST_CHUNKS = 32

Results = tuple[Tensor, Tensor, Tensor, Tensor]


def _loss_and_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    logits: Tensor | None,
    scale: Tensor | None,
    ignore_index: int,
    is_mean: bool,
    dtype: torch.dtype,
    wanted: Sequence[bool],
) -> Results:
    """The loss, and `scale` times its gradients for the `wanted` of hidden, weight and bias."""
    exact = torch.promote_types(dtype, torch.float32)
    rows, classes = hidden.flatten(0, -2), weight.size(0)
    is_counted = target.reshape(-1, 1) != ignore_index
    target = torch.where(is_counted, target.reshape(-1, 1), 0)
    count = is_counted.sum() if is_mean else 1
    factor = (rows.new_ones((), dtype=exact) if scale is None else scale.to(exact)) / count
    factors = torch.where(is_counted, factor, 0)

    picked = rows.new_empty((len(rows), 1), dtype=exact)
    d_hidden = rows.new_empty(rows.shape if wanted[0] else 0)
    d_weight = rows.new_zeros(weight.shape if wanted[1] else 0, dtype=exact)
    d_bias = rows.new_zeros(classes if wanted[2] else 0, dtype=exact)
    length = _chunk_length(len(rows), classes * exact.itemsize)
    product = rows.new_empty((length, classes))
    work = product if product.dtype == exact else torch.empty_like(product, dtype=exact)
    for start in range(0, len(rows), length):
        part = slice(start, start + length)
        inputs = rows[part]
        narrow, wide = product[: len(inputs)], work[: len(inputs)]
        if logits is not None:
            scores = logits.flatten(0, -2)[part]
        elif bias is None:
            scores = torch.mm(inputs, weight.t(), out=narrow)
        else:
            scores = torch.addmm(bias, inputs, weight.t(), out=narrow)
        torch.log_softmax(scores if scores.dtype == exact else wide.copy_(scores), 1, out=wide)
        torch.gather(wide, 1, target[part], out=picked[part])
        if not any(wanted):
            continue
        wide.exp_().mul_(factors[part]).scatter_add_(1, target[part], -factors[part])
        gradient = wide if work is product else narrow.copy_(wide)
        if wanted[0]:
            torch.mm(gradient, weight, out=d_hidden[part])
        if wanted[1]:
            _accumulate(d_weight, gradient.t(), inputs)
        if wanted[2]:
            d_bias += wide.sum(0)
    loss = -torch.where(is_counted, picked, 0).sum() / count
    d_hidden = d_hidden.view(hidden.shape) if wanted[0] else d_hidden
    return loss.to(dtype), d_hidden, d_weight.to(hidden.dtype), d_bias.to(hidden.dtype)


def _chunk_length(rows: int, row_bytes: int) -> int:
    """Rows in a chunk, for chunks of equal length."""
    longest = max(CHUNK_BYTES // row_bytes, FEWEST_ROWS, -(-rows // MOST_CHUNKS))
    return max(1, -(-rows // max(1, -(-rows // longest))))


def _accumulate(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
        return
    length = max(1, CHUNK_BYTES // (right.size(1) * total.element_size()))
    for sums, block in zip(total.split(length), left.split(length), strict=True):
        sums += block @ right


def _shapes(hidden: Tensor, weight: Tensor, *rest: Any) -> Results:
    *_, dtype, wanted = rest
    shapes = (hidden.shape, weight.shape, weight.shape[:1])
    first, second, third = (
        hidden.new_empty(s if w else 0) for s, w in zip(shapes, wanted, strict=True)
    )
    return hidden.new_empty((), dtype=dtype), first, second, third


def _setup(ctx: Any, inputs: Sequence[Any], output: Results) -> None:
    hidden, weight, bias, target, _, _, *ctx.settings, wanted = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.has_gradients = any(wanted)
    ctx.save_for_backward(*(output[1:] if ctx.has_gradients else (hidden, weight, bias, target)))


def _backward(ctx: Any, scale: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:3])
    if ctx.has_gradients:
        gradients = [gradient * scale for gradient in ctx.saved_tensors]
    else:
        gradients = operator()(*ctx.saved_tensors, None, scale, *ctx.settings, wanted)[1:]
    return *(g if w else None for g, w in zip(gradients, wanted, strict=True)), *[None] * 7


@functools.cache
def operator() -> Any:
    """The operator, registered on first use so that importing fxpasses registers nothing."""

    @functools.wraps(_loss_and_gradients)
    def kernel(*args: Any) -> Results:
        with _torch.without_autocast():
            return _loss_and_gradients(*args)

    definition = torch.library.custom_op("fxpasses::linear_cross_entropy", kernel, mutates_args=())
    definition.register_fake(_shapes)
    definition.register_autograd(_backward, setup_context=_setup)
    return _torch.default_overload(definition)
