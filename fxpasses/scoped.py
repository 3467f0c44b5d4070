"""Settings that last for the length of a block."""

import contextlib
import contextvars
import gc
from collections.abc import Iterator
from typing import TypeVar

from .config import YOUNG_OBJECTS

T = TypeVar("T")


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Tracing makes objects so fast that scans of the whole heap would take much of its time."""
    thresholds = gc.get_threshold()
    if not 0 < thresholds[0] < YOUNG_OBJECTS:  # Also true inside another such block.
        yield
        return
    gc.set_threshold(YOUNG_OBJECTS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
