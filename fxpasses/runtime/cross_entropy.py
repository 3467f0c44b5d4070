"""The operator that computes a linear head's cross-entropy, and its gradients, in chunks."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..graph.nodes import example_sizes
from ..memory.operators import SCRATCH
from .chunks import Problem, Sizes, by_classes, by_rows, scratch_bytes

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
    dropped: Tensor | None = None,
) -> Results:
    """The loss, and `scale` times its gradients for the `wanted` of hidden, weight and bias.

    The logits of `dropped` rows get a gradient of zero even if they are not finite.
    """
    exact = torch.promote_types(dtype, torch.float32)
    rows = hidden.flatten(0, -2)
    is_counted = target.reshape(-1, 1) != ignore_index
    target = torch.where(is_counted, target.reshape(-1, 1), 0)
    count = is_counted.sum() if is_mean else 1
    factor = (rows.new_ones((), dtype=exact) if scale is None else scale.to(exact)) / count
    logits = None if logits is None else logits.flatten(0, -2)
    factors = torch.where(is_counted, factor, 0)
    dropped = None if dropped is None else dropped.reshape(-1, 1)
    problem = Problem(rows, weight, bias, logits, target, factors, dropped)
    gradients: list[Any]
    if wanted[1] or wanted[2]:
        picked, *gradients = by_rows(problem, wanted)
    else:
        picked, *gradients = *by_classes(problem, wanted[0]), None, None
    loss = -torch.where(is_counted, picked, 0).sum() / count
    first, second, third = (
        gradient.to(hidden.dtype).contiguous().view(shape) if is_wanted else hidden.new_empty(0)
        for gradient, shape, is_wanted in zip(
            gradients, _gradient_shapes(hidden, weight), wanted, strict=True
        )
    )
    return loss.to(dtype), first, second, third


def _gradient_shapes(hidden: Tensor, weight: Tensor) -> tuple[torch.Size, ...]:
    return hidden.shape, weight.shape, weight.shape[:1]


def _shapes(hidden: Tensor, weight: Tensor, *rest: Any) -> Results:
    dtype, wanted = rest[6:8]
    shapes = _gradient_shapes(hidden, weight)
    first, second, third = (
        hidden.new_empty(s if w else 0) for s, w in zip(shapes, wanted, strict=True)
    )
    return hidden.new_empty((), dtype=dtype), first, second, third


def _setup(ctx: Any, inputs: Sequence[Any], output: Results) -> None:
    hidden, weight, bias, target, _, _, *ctx.settings, wanted, dropped = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.has_gradients = any(wanted)
    operands = hidden, weight, bias, target, dropped
    ctx.save_for_backward(*(output[1:] if ctx.has_gradients else operands))


def _backward(ctx: Any, scale: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:3])
    if ctx.has_gradients:
        gradients = [gradient * scale for gradient in ctx.saved_tensors]
    else:
        *operands, dropped = ctx.saved_tensors
        _, *gradients = linear_cross_entropy()(
            *operands, None, scale, *ctx.settings, wanted, dropped
        )
    others = [None] * (len(ctx.needs_input_grad) - 3)
    return *(g if w else None for g, w in zip(gradients, wanted, strict=True)), *others


def _scratch(call: Mapping[str, Any]) -> int:
    hidden, wanted = call["hidden"], call["wanted"]
    *leading, width = example_sizes(hidden.shape)
    sizes = Sizes(math.prod(leading), width, example_sizes(call["weight"].shape)[0])
    exact = torch.promote_types(call["dtype"], torch.float32)
    return scratch_bytes(sizes, (hidden.element_size(), exact.itemsize), wanted, hidden.device)


SCRATCH["fxpasses.linear_cross_entropy"] = _scratch


@functools.cache
def linear_cross_entropy() -> Any:
    """The operator, registered on first use so that importing fxpasses registers nothing."""

    @functools.wraps(_loss_and_gradients)
    def kernel(*args: Any) -> Results:
        with _torch.without_autocast():
            return _loss_and_gradients(*args)

    definition = torch.library.custom_op("fxpasses::linear_cross_entropy", kernel, mutates_args=())
    definition.register_fake(_shapes)
    definition.register_autograd(_backward, setup_context=_setup)
    return _torch.operators.default_overload(definition)
