"""The peak memory of a step, for the examples beside this file."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@contextlib.contextmanager
def peak_mib_of_block() -> Iterator[Callable[[], float]]:
    """It yields a function that tells, after the block, the most that it allocated at once."""

    def peak() -> float:
        events = sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        on_device = (event for event in events if event.device_type().name.lower() == DEVICE)
        changes = (event.nbytes() for event in on_device if event.name() == "[memory]")
        return max(itertools.accumulate(changes)) / 2**20

    with torch.profiler.profile(profile_memory=True) as trace:
        yield peak


def peak_mib(step: Callable[[], object]) -> float:
    with peak_mib_of_block() as peak:
        step()
    return peak()
