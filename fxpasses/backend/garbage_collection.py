"""Keeping Python's garbage collector out of the way while compiling."""

import contextlib
import gc
from collections.abc import Iterator

YOUNG_THRESHOLD = 100_000


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Tracing makes objects so fast that scans of the whole heap would take much of its time."""
    thresholds = gc.get_threshold()
    if not 0 < thresholds[0] < YOUNG_THRESHOLD:  # Also true inside another such block.
        yield
        return
    gc.set_threshold(YOUNG_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
