"""Clipped gradients for Opacus's `DPOptimizer`, which adds the noise and does the accounting."""

from collections.abc import Callable
from typing import Any

import torch

from .errors import FxPassesError
from .per_sample import clipped_grad_sum

__all__ = ["private_backward"]


def private_backward(
    model: torch.nn.Module,
    loss_fn: Callable[[Any, Any], torch.Tensor],
    optimizer: torch.optim.Optimizer,
    *,
    chunk_size: int = 16,
    compiler: str = "inductor",
) -> Callable[..., torch.Tensor]:
    """A function of `(inputs, target)` to call in place of forward and `loss.backward()`.

    It gives `optimizer` the batch's gradients, clipped to its `max_grad_norm`, and returns each
    sample's loss. The other arguments are those of `clipped_grad_sum`.
    """
    dp_optimizer = _checked(optimizer)
    clipped = clipped_grad_sum(
        model,
        loss_fn,
        dp_optimizer.max_grad_norm,
        return_loss=True,
        chunk_size=chunk_size,
        compiler=compiler,
    )

    def backward(inputs: Any, target: Any = None) -> torch.Tensor:
        names = {parameter: name for name, parameter in model.named_parameters()}
        parameters = dp_optimizer.params
        _check_parameters(parameters, names)
        clipped._set_max_norm(dp_optimizer.max_grad_norm)  # A scheduler may change it.
        sums, losses = clipped(inputs, target)
        for parameter in parameters:
            # The optimizer finds no samples left to clip, and adds its noise to the sum.
            parameter.grad_sample = parameter.new_empty(0, *parameter.shape)
            total, earlier = sums[names[parameter]], getattr(parameter, "summed_grad", None)
            parameter.summed_grad = total if earlier is None else earlier + total
        return losses

    return backward


def _checked(optimizer: Any) -> Any:
    try:
        from opacus.optimizers import DistributedDPOptimizer, DPOptimizer
    except ImportError as error:
        raise FxPassesError(
            'this needs Opacus: install fxpasses with the extra "opacus"'
        ) from error
    # Its other optimizers clip in their own ways, from per-sample gradients.
    if type(optimizer) not in (DPOptimizer, DistributedDPOptimizer):
        raise FxPassesError(
            "optimizer must be Opacus's DPOptimizer or DistributedDPOptimizer, not "
            f"{type(optimizer).__name__}"
        )
    return optimizer


def _check_parameters(parameters: list[Any], names: dict[Any, str]) -> None:
    for parameter in parameters:
        if parameter not in names:
            raise FxPassesError("the optimizer has a parameter that the model does not")
        if hasattr(parameter, "full_tensor"):
            raise FxPassesError(
                f"{names[parameter]} is sharded, which DPOptimizer does not support; "
                "use clipped_grad_sum"
            )
        if getattr(parameter, "grad_sample", None) is not None:
            raise FxPassesError(
                "the last batch's gradients are still there; call optimizer.step() and "
                "optimizer.zero_grad() between batches"
            )
