"""The check of ordering: every copy over the bus against all else that touches its memory.

It runs in each simulated process, prints what it finds, and then makes the process fail.
`torch.cuda._sanitizer` would see neither Triton's kernels, nor slices, nor a block that is freed
while a copy reads it. Here a compiled graph reads its inputs and writes its results, and the
allocator writes to a block as it gives it out and takes it back. Eager operators are not seen.
"""

import atexit
import bisect
import ctypes
import enum
import itertools
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NamedTuple

from . import library

MOST_PRINTED = 10
FAILED = 70
Clock = dict[int, int]  # By stream, the number of its last access that is known to be over.


class Call(enum.IntEnum):
    """As in `stand_in.h`."""

    RECORD, WAIT, SYNC_EVENT, SYNC_STREAM, SYNC_DEVICE, COPY = range(6)


class Access(NamedTuple):
    stream: int
    number: int
    what: str
    writes: bool
    is_copy: bool = False


class Checker:
    def __init__(self) -> None:
        self.findings: list[str] = []
        self.copies = 0
        self._lock, self._numbers = threading.RLock(), itertools.count(1)
        self._streams: dict[int, Clock] = defaultdict(dict)
        self._events: dict[int, Clock] = {}
        self._host: Clock = {}  # All that is launched from now on comes after this.
        self._starts: list[int] = []  # Of the blocks that are given out, in order.
        # For each block: its stream, and the last access of each kind from each stream.
        self._blocks: dict[int, tuple[int, dict[Any, Access]]] = {}
        self._pinned: dict[int, dict[range, Access]] = defaultdict(dict)  # By stream.

    def on_call(self, call: int, stream: int, first: int, second: int, size: int) -> None:
        with self._lock:
            if call == Call.RECORD:
                self._events[first] = dict(self._streams[stream])
            elif call == Call.WAIT:
                _advance(self._streams[stream], [self._events.get(first, {})])
            elif call == Call.SYNC_EVENT:
                _advance(self._host, [self._events.get(first, {})])
            elif call == Call.SYNC_STREAM:
                _advance(self._host, [self._streams[stream]])
            elif call == Call.SYNC_DEVICE:
                _advance(self._host, self._streams.values())
            else:
                self._copy(stream, first, second, size)

    def allocate(self, address: int, stream: int) -> None:
        with self._lock:
            bisect.insort(self._starts, address)
            self._blocks[address] = stream, {}
            self.touch([address], stream, "the block's allocation", writes=True)

    def free(self, address: int) -> None:
        with self._lock:
            if address in self._blocks:
                self.touch([address], self._blocks[address][0], "freeing the block", writes=True)
                del self._blocks[address], self._starts[bisect.bisect_left(self._starts, address)]

    def touch(self, blocks: Iterable[int], stream: int, what: str, *, writes: bool) -> None:
        with self._lock:
            access = self._next(stream, what, writes)
            for block in self._blocks.keys() & blocks:
                self._note(block, access)

    def _copy(self, stream: int, target: int, source: int, size: int) -> None:
        self.copies += 1
        is_reload = library.is_device_pointer(target)
        on_device, on_host = (target, source) if is_reload else (source, target)
        what = "a copy to the device" if is_reload else "a copy to the host"
        access = self._next(stream, what, is_reload)._replace(is_copy=True)
        if place := bisect.bisect_right(self._starts, on_device):
            self._note(self._starts[place - 1], access)
        span, access = range(on_host, on_host + size), access._replace(writes=not is_reload)
        for other in self._pinned.keys() - {stream}:
            for each, earlier in self._pinned[other].items():
                if each.start < span.stop and span.start < each.stop:
                    self._check(earlier, access)
        self._pinned[stream][span] = access

    def _next(self, stream: int, what: str, writes: bool) -> Access:
        self._streams[stream][stream] = number = next(self._numbers)
        return Access(stream, number, what, writes)

    def _note(self, block: int, access: Access) -> None:
        accesses = self._blocks[block][1]
        for earlier in [*accesses.values()]:
            self._check(earlier, access)
        accesses[access.stream, access.writes, access.is_copy] = access

    def _check(self, earlier: Access, later: Access) -> None:
        if not ((earlier.is_copy or later.is_copy) and (earlier.writes or later.writes)):
            return
        clocks = self._streams[later.stream], self._host
        if all(clock.get(earlier.stream, 0) < earlier.number for clock in clocks):
            self.findings.append(f"{later.what} does not wait for {earlier.what}")
            if len(self.findings) <= MOST_PRINTED:
                print(f"simulate-cuda: {self.findings[-1]}", file=sys.stderr)


def _advance(clock: Clock, others: Iterable[Clock]) -> None:
    for other in others:
        clock |= {stream: n for stream, n in other.items() if n > clock.get(stream, 0)}


checker = Checker()
_LISTENER = ctypes.CFUNCTYPE(None, ctypes.c_int, *[ctypes.c_size_t] * 4)(checker.on_call)


def listen(torch: ModuleType) -> None:
    from torch.cuda import _gpu_trace

    listener = ctypes.c_void_p.in_dll(library.stand_in(), "simulated_listener")
    listener.value = ctypes.cast(_LISTENER, ctypes.c_void_p).value
    torch._C._activate_gpu_trace()
    _gpu_trace.register_callback_for_memory_allocation(lambda at: checker.allocate(at, _stream()))
    _gpu_trace.register_callback_for_memory_deallocation(checker.free)

    @atexit.register
    def report() -> None:
        listener.value = None
        if checker.copies:
            counts = f"{checker.copies} copies over the bus, {len(checker.findings)} out of order"
            pinned = f"{library.pinned_bytes() / 2**30:.1f} GiB pinned"
            print(f"simulate-cuda: {counts}; {pinned}", file=sys.stderr, flush=True)
        if checker.findings:
            sys.stdout.flush()
            os._exit(FAILED)


def watch_graphs(output_code: ModuleType) -> None:
    call: Callable[..., Any] = output_code.CompiledFxGraph.__call__

    def watched(graph: Any, inputs: list[Any]) -> Any:
        if blocks := _blocks_of(inputs):
            checker.touch(blocks, _stream(), "a graph's read", writes=False)
        results = call(graph, inputs)
        if made := _blocks_of(results) - blocks:
            checker.touch(made, _stream(), "a graph's write", writes=True)
        return results

    output_code.CompiledFxGraph.__call__ = watched


def _blocks_of(values: Iterable[Any]) -> set[int]:
    torch = sys.modules["torch"]
    plain = (each for each in values if type(each) in (torch.Tensor, torch.nn.Parameter))
    dense = (each for each in plain if each.is_cuda and each.layout == torch.strided)
    return {each.untyped_storage().data_ptr() for each in dense}


def _stream() -> int:
    return sys.modules["torch"]._C._cuda_getCurrentRawStream(0)
