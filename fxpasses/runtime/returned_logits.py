"""The gradient of returned logits, which costs nothing unless somebody uses them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


class _Attach(torch.autograd.Function):
    """Declares logits that were computed without gradients to be `linear(hidden, weight, bias)`."""

    @staticmethod
    def forward(ctx: Any, logits: list[torch.Tensor], *operands: torch.Tensor | None) -> Any:
        # As in eager mode, each factor is kept only for the other's gradient.
        (hidden, weight, _), (_, wants_hidden, wants_weight, _) = operands, ctx.needs_input_grad
        assert hidden is not None
        ctx.dtype = hidden.dtype
        ctx.save_for_backward(hidden if wants_weight else None, weight if wants_hidden else None)
        # As an argument of their own they would come back as a view, which cannot be written to.
        return logits[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        hidden, weight = ctx.saved_tensors
        _, wants_hidden, wants_weight, wants_bias = ctx.needs_input_grad
        gradient = gradient.to(ctx.dtype)
        rows = gradient.flatten(0, -2)
        return (
            None,
            gradient @ weight.to(ctx.dtype) if wants_hidden else None,
            rows.t() @ hidden.flatten(0, -2) if wants_weight else None,
            rows.sum(0) if wants_bias else None,
        )


@dataclass
class ReturnedLogits:
    """Wraps a compiled graph whose last output is the head's input."""

    positions: list[int]
    weight_index: int
    bias_index: int | None

    def __call__(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> list[Any]:
            *results, hidden = compiled(*args)
            bias = None if self.bias_index is None else args[self.bias_index]
            with torch.enable_grad():
                logits = _Attach.apply(
                    [results[self.positions[0]]], hidden, args[self.weight_index], bias
                )
            return [logits if i in self.positions else result for i, result in enumerate(results)]

        return run
