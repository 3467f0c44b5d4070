"""Per-sample gradients, from one sample's graph of operators."""

import torch

from .gradients import ClippedSum, PerSample
from .subject import LossFunction


def per_sample_grads(
    model: torch.nn.Module,
    loss_fn: LossFunction,
    *,
    return_loss: bool = False,
    chunk_size: int = 16,
    compiler: str = "inductor",
) -> PerSample:
    """A function of `(inputs, target)` that gives `{parameter name: [batch, *shape]}`.

    `inputs` is a tensor, a tuple of arguments or a dict of keyword arguments, and each tensor in it
    and in `target` has the batch first. `loss_fn(output, target)` sees a batch of one. With
    `return_loss` the function gives `(gradients, each sample's loss)`.

    Each call reads the current weights and leaves out frozen ones. Samples run `chunk_size` at a
    time, so one compile serves every batch size. `compiler="eager"` generates no code.
    """
    return PerSample(model, loss_fn, return_loss, chunk_size, compiler)


def clipped_grad_sum(
    model: torch.nn.Module,
    loss_fn: LossFunction,
    max_norm: float,
    *,
    return_loss: bool = False,
    chunk_size: int = 16,
    compiler: str = "inductor",
) -> ClippedSum:
    """Like `per_sample_grads`, but it gives the sum over the batch, as `{name: [*shape]}`.

    Each sample's gradient is first scaled down to a norm of at most `max_norm`, over all the
    parameters together. One that is not finite adds nothing.
    """
    clipped = ClippedSum(model, loss_fn, return_loss, chunk_size, compiler)
    clipped._set_max_norm(max_norm)
    return clipped
