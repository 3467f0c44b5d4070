"""Copies between a device and pinned memory, on one stream beside the compute streams."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, get_device_module

from ... import config

Pairs = Sequence[tuple[Tensor, Tensor]]  # Each a target and its source.


class Copy:
    """It starts after all that `stream` has been given, and holds its tensors until that waits.

    Dropping it waits too, so neither an exception nor a lost graph frees memory that is in use.
    """

    def __init__(self, pairs: Pairs, stream: Any, device: torch.device) -> None:
        copies = _copy_stream(device)
        copies.wait_stream(stream)
        try:
            with on_stream(copies, device):
                for target, source in pairs:
                    target.copy_(source, non_blocking=True)
        finally:
            self.wait = weakref.finalize(self, _wait, stream, copies.record_event(), pairs)
            self.wait.atexit = False


def _wait(stream: Any, done: Any, pairs: Pairs) -> None:
    """The host does not block. Whatever reuses their memory comes later on this stream."""
    stream.wait_event(done)


def current_stream(device: torch.device) -> Any:
    return get_device_module(device).current_stream(device)


def on_stream(stream: Any, device: torch.device) -> contextlib.AbstractContextManager[None]:
    return get_device_module(device).stream(stream)


@functools.cache
def _copy_stream(device: torch.device) -> Any:
    """With only one, pinned memory can be reused at once, as copies run in order."""
    return get_device_module(device).Stream(device)


def multiplications_per_byte_copied(pinned: Tensor, device: torch.device) -> int:
    """Timed on a GPU, for the slower of the two directions and a matmul in half precision."""

    def milliseconds(operation: Callable[[], object]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        operation()
        start.record()
        for _ in range(config.PROBES):
            operation()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    width = config.PROBED_WIDTH
    with torch.cuda.device(device):
        factor, product = torch.zeros(2, width, width, dtype=torch.float16, device=device)
        matmul = milliseconds(functools.partial(torch.mm, factor, factor, out=product))
        del factor, product
        buffer = torch.empty_like(pinned, device=device)
        ways = (pinned, buffer), (buffer, pinned)
        copy = max(milliseconds(functools.partial(a.copy_, b, non_blocking=True)) for a, b in ways)
    return max(1, round(copy / len(pinned) * width**3 / matmul))
