"""Whether a language model trains on a card, worked out from its config with no weights."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .. import config
from ..progress import progress
from ..runtime.budget.auto import usable
from .model import Job, build
from .peaks import PlannedStep, checkpointed_peak

TOKENS_STEP = 64  # A longest sequence is a multiple of this.
MOST_ROWS = 2**16


class Reach(NamedTuple):
    """Of one way to run the step. A size is 0 if none fits."""

    peak: int
    longest_sequence: int  # At the batch that was asked for.
    largest_batch: int  # At the length that was asked for.


@dataclass
class Answer:
    weights: int
    gradients: int
    optimizer_state: int
    room: int  # What `"auto"` would leave to a step.
    most_tokens: int  # The search goes no further than the model's positions.
    ours: Reach
    checkpointing: Reach
    time: float | None  # Of the fastest plan that fits, as a ratio to the plan with no limit.
    offloaded: int  # By that plan.


def fit(job: Job, card: int, host_budget: int | None = None) -> Answer:
    with progress(f"Building {job.model} without weights"):
        model, positions = build(job)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in trained:  # As when gradients are accumulated, which takes the most.
        weight.grad = torch.empty_like(weight)
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    gradients, state = sum(weight.nbytes for weight in trained), job.state_bytes(trained)
    free = card - config.CUDA_CONTEXT_BYTES - config.GPU.reserved_bytes
    room = usable(free - weights - gradients - state, torch.device("cuda"))
    most = max(job.tokens, positions)

    def reach(peak: Callable[[int, int], int]) -> Reach:
        peak, start = functools.cache(peak), max(1, job.tokens // TOKENS_STEP)
        steps = largest(
            lambda n: peak(job.batch, n * TOKENS_STEP), room, start, most // TOKENS_STEP
        )
        rows = largest(lambda n: peak(n, job.tokens), room, job.batch, MOST_ROWS)
        own = peak(job.batch, job.tokens)
        return Reach(own, max(steps * TOKENS_STEP, job.tokens * (own <= room)), rows)

    with progress("Planning the step"):
        step = PlannedStep(model, min(job.tokens, positions), host_budget)
        ours, plan = reach(step.least_peak), step.fastest_within(room, job.batch, job.tokens)
    with progress("Sizing the step under checkpointing"):
        theirs = reach(functools.partial(checkpointed_peak, model))
    return Answer(weights, gradients, state, room, most, ours, theirs, *plan)


def largest(peak: Callable[[int], int], room: int, start: int, most: int) -> int:
    """The greatest size up to `most` whose peak fits. Peaks are dear, so it goes by secants."""
    fits, fails, last, size = 0, most + 1, (0, 0), min(start, most)
    while room and fails - fits > 1:
        point = size, peak(size)
        fits, fails = (size, fails) if point[1] <= room else (fits, size)
        slope, last = (point[1] - last[1]) / (size - last[0]), point
        size = size + int((room - point[1]) // slope) if slope > 0 else (fits + fails) // 2
        size = max(fits + 1, min(size, fails - 1))
    return fits
