"""The peak memory of a step, for the examples beside this file."""

import itertools
from collections.abc import Callable

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def peak_mib(step: Callable[[], object]) -> float:
    """The most that `step` has allocated at once."""
    with torch.profiler.profile(profile_memory=True) as trace:
        step()
    events = sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    on_device = (event for event in events if event.device_type().name.lower() == DEVICE)
    changes = (event.nbytes() for event in on_device if event.name() == "[memory]")
    return max(itertools.accumulate(changes)) / 2**20
