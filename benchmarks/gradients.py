"""Gradients of a job, and how far two sets of them are apart."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .real_workloads import Job

Gradients = Sequence[torch.Tensor | None]


def gradients_of(job: Job, function: Callable[..., Any]) -> Gradients:
    torch.manual_seed(1)
    job.forward(function).backward()
    gradients = [leaf.grad for leaf in job.leaves]
    job.drop_gradients()
    return gradients


def relative_error(found: Gradients, expected: Gradients) -> float:
    """The norm of the difference over the norm of what is expected, over all leaves together."""
    if [gradient is None for gradient in found] != [gradient is None for gradient in expected]:
        raise RuntimeError("the two steps gave gradients to different leaves")
    pairs = [(a, b) for a, b in zip(found, expected, strict=True) if b is not None]
    differences = torch.stack([(a.to(b.device).float() - b).norm() for a, b in pairs])
    norms = torch.stack([b.float().norm() for _, b in pairs])
    return (differences.norm() / norms.norm()).item()
