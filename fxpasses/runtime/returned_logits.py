"""The gradient of returned logits, which costs nothing unless somebody uses them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .. import _torch


@dataclass
class ReturnedLogits:
    """Wraps a compiled graph whose last outputs are private copies of what the heads read."""

    recompute: Callable[..., Tensor]  # The logits, from the weights and those copies.
    positions: list[int]  # Of the logits among the outputs.
    weights: list[int]  # Among the inputs.
    copies: int
    casts: list[int]  # The weights, by their places above, whose casts are the very last outputs.

    def __call__(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> list[Any]:
            results, weights = list(compiled(*args)), [args[index] for index in self.weights]
            with torch.enable_grad():
                for place in reversed(self.casts):
                    weights[place] = _Cast.apply(weights[place], [results.pop()])
                operands = *weights, *results[-self.copies :]
                logits = _Attach.apply(self, [results[self.positions[0]]], *operands)
            del results[-self.copies :]
            return [logits if i in self.positions else result for i, result in enumerate(results)]

        return run


class _Cast(torch.autograd.Function):
    """Declares a tensor that was computed without gradients to be the cast of `weight`."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, cast: list[Tensor]) -> Tensor:
        return cast[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, None


class _Attach(torch.autograd.Function):
    """Declares logits that were computed without gradients to come from `operands`."""

    @staticmethod
    def forward(ctx: Any, source: ReturnedLogits, logits: list[Tensor], *operands: Tensor) -> Any:
        ctx.source = source
        ctx.save_for_backward(*operands)
        # As an argument of their own they would come back as a view, which cannot be written to.
        return logits[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        is_wanted, count = ctx.needs_input_grad[2:], len(ctx.source.weights)
        is_nested = torch.is_grad_enabled()
        with torch.enable_grad(), _torch.without_autocast():
            # Views, so that autograd stops short of a weight's hooks and its other uses.
            operands = [operand.view_as(operand) for operand in ctx.saved_tensors]
            edge = get_gradient_edge(ctx.source.recompute(operands[:count], operands[count:]))
        wanted = [operand for operand, wants in zip(operands, is_wanted, strict=True) if wants]
        found = iter(torch.autograd.grad([edge], wanted, [gradient], create_graph=is_nested))
        return None, None, *(next(found) if wants else None for wants in is_wanted)
