"""Clipped gradients for Opacus's `DPOptimizer`, which adds the noise and does the accounting."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .errors import FxPassesError, UnsafeRewriteError
from .per_sample.gradients import ClippedSum

__all__ = ["private_backward"]


class _ClippedBatch(NamedTuple):
    """One parameter's share of a batch that no step has taken yet."""

    total: torch.Tensor
    max_norm: float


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
    clipped = ClippedSum(model, loss_fn, True, chunk_size, compiler)
    clipped._set_max_norm(dp_optimizer.max_grad_norm)

    def backward(inputs: Any, target: Any = None) -> torch.Tensor:
        names = {parameter: name for name, parameter in model.named_parameters()}
        parameters = dp_optimizer.params
        _check_parameters(parameters, names)
        clipped._set_max_norm(dp_optimizer.max_grad_norm)  # A scheduler may change it.
        # As in Opacus, the norm is over the optimizer's parameters alone.
        sums, losses = clipped._for_parameters(set(parameters), inputs, target)
        dp_optimizer.clip_and_accumulate = functools.partial(_clip_and_accumulate, dp_optimizer)
        for parameter in parameters:
            # Opacus finds no samples left to clip. The sum rides on `grad_sample`, so that
            # whatever discards a batch in Opacus discards it too.
            parameter.grad_sample = parameter.new_empty(0, *parameter.shape)
            batch = _ClippedBatch(sums[names[parameter]], clipped._max_norm)
            parameter.grad_sample.fxpasses_batch = batch
            # Only a skipped step carries its sum over. `model.zero_grad()` leaves a released one.
            is_carried = dp_optimizer._is_last_step_skipped
            parameter.summed_grad = getattr(parameter, "summed_grad", None) if is_carried else None
        return losses

    return backward


def _clip_and_accumulate(optimizer: Any) -> None:
    """The first part of `optimizer.step()`: Opacus's own, and then the batch's clipped sums."""
    batches = {p: batch for p in optimizer.params if (batch := _batch_of(p)) is not None}
    for batch in batches.values():
        if batch.max_norm != float(optimizer.max_grad_norm):
            raise UnsafeRewriteError(
                f"the batch was clipped to {batch.max_norm}, but max_grad_norm, which scales the "
                f"noise, is now {optimizer.max_grad_norm}; change it after optimizer.step()"
            )
    type(optimizer).clip_and_accumulate(optimizer)  # It refuses a batch that a step has taken.
    for parameter, batch in batches.items():
        parameter.summed_grad += batch.total
        del parameter.grad_sample.fxpasses_batch


def _batch_of(parameter: Any) -> _ClippedBatch | None:
    held = getattr(parameter, "grad_sample", None)
    if isinstance(held, list) and hasattr(held[0], "fxpasses_batch"):
        raise UnsafeRewriteError(
            "an ordinary backward ran after private_backward, so samples could count twice in this "
            "step; call optimizer.zero_grad(), and use one of the two"
        )
    return getattr(held, "fxpasses_batch", None)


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
    if len(set(parameters)) != len(parameters):
        raise UnsafeRewriteError(
            "the optimizer lists a parameter twice, so its gradient would be released twice"
        )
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
                "the gradients of the last batch, or of an ordinary backward, are still there; "
                "call optimizer.step() and optimizer.zero_grad() between batches"
            )
