"""The check of ordering: each copy on a side stream against all else that touches its memory.

It runs in each simulated process, prints what it finds, and then makes the process fail.
`torch.cuda._sanitizer` would see neither Triton's kernels, nor slices, nor a block that is freed
while a copy reads it. Here a compiled graph reads its inputs and writes its results, and a storage
is written to as it is allocated and freed. Other eager operators are not seen.
"""

import atexit
import ctypes
import enum
import itertools
import os
import sys
import threading
import weakref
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

    RECORD, WAIT, SYNC_EVENT, SYNC_STREAM, SYNC_DEVICE = range(5)


class Access(NamedTuple):
    stream: int
    number: int
    what: str
    writes: bool
    is_copy: bool = False


class Block(NamedTuple):
    stream: int  # The allocator reuses it there.
    accesses: dict[Any, Access]  # The last of each kind from each stream.


class Checker:
    def __init__(self) -> None:
        self.findings: list[str] = []
        self.copies = 0
        self._lock, self._numbers = threading.RLock(), itertools.count(1)
        self._streams: dict[int, Clock] = defaultdict(dict)
        self._events: dict[int, Clock] = {}
        self._host: Clock = {}  # All that is launched from now on comes after this.
        self._blocks: dict[int, Block] = {}  # By the id of the storage.
        self._pinned: dict[int, dict[range, Access]] = defaultdict(dict)  # By stream.

    def on_call(self, call: int, stream: int, event: int) -> None:
        with self._lock:
            if call == Call.RECORD:
                self._events[event] = dict(self._streams[stream])
            elif call == Call.WAIT:
                _advance(self._streams[stream], [self._events.get(event, {})])
            elif call == Call.SYNC_EVENT:
                _advance(self._host, [self._events.get(event, {})])
            elif call == Call.SYNC_STREAM:
                _advance(self._host, [self._streams[stream]])
            else:
                _advance(self._host, self._streams.values())

    def touch(self, storages: Iterable[Any], what: str, *, writes: bool) -> None:
        with self._lock:
            access = self._next(_stream(), what, writes)
            for storage in storages:
                self._note(self._block_of(storage, access.stream), access)

    def copy(self, target: Any, source: Any, compute_stream: int) -> None:
        with self._lock:
            self.copies += 1
            on_device, on_host = (target, source) if target.is_cuda else (source, target)
            what = f"a copy to the {'device' if target.is_cuda else 'host'}"
            access = self._next(stream := _stream(), what, target.is_cuda)._replace(is_copy=True)
            self._note(self._block_of(on_device.untyped_storage(), compute_stream), access)
            span = range(on_host.data_ptr(), on_host.data_ptr() + on_host.nbytes)
            self._pinned[stream][span] = access = access._replace(writes=not target.is_cuda)
            for other in self._pinned.keys() - {stream}:
                for each, earlier in self._pinned[other].items():
                    if each.start < span.stop and span.start < each.stop:
                        self._check(earlier, access)

    def _block_of(self, storage: Any, stream: int) -> Block:
        """One that is new here may have been in use by anything that its stream has run so far."""
        if id(storage) not in self._blocks:
            last = Access(stream, self._streams[stream].get(stream, 0), "its allocation", True)
            self._blocks[id(storage)] = Block(stream, {None: last})
            weakref.finalize(storage, self._free, id(storage)).atexit = False
        return self._blocks[id(storage)]

    def _free(self, key: int) -> None:
        with self._lock:
            block = self._blocks.pop(key)
            self._note(block, self._next(block.stream, "freeing a storage", writes=True))

    def _next(self, stream: int, what: str, writes: bool) -> Access:
        self._streams[stream][stream] = number = next(self._numbers)
        return Access(stream, number, what, writes)

    def _note(self, block: Block, access: Access) -> None:
        for earlier in [*block.accesses.values()]:
            self._check(earlier, access)
        block.accesses[access.stream, access.writes, access.is_copy] = access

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
_LISTENER = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t)(checker.on_call)


def listen(torch: ModuleType) -> None:
    listener = ctypes.c_void_p.in_dll(library.stand_in(), "simulated_listener")
    listener.value = ctypes.cast(_LISTENER, ctypes.c_void_p).value
    _watch_side_streams(torch)

    @atexit.register
    def report() -> None:
        listener.value = None
        if checker.copies:
            counts = (
                f"{checker.copies} copies on side streams, {len(checker.findings)} out of order"
            )
            pinned = f"{library.pinned_bytes() / 2**30:.1f} GiB pinned"
            print(f"simulate-cuda: {counts}; {pinned}", file=sys.stderr, flush=True)
        if checker.findings:
            sys.stdout.flush()
            os._exit(FAILED)


def _watch_side_streams(torch: ModuleType) -> None:
    class Copies(torch.overrides.TorchFunctionMode):
        def __init__(self) -> None:
            self._compute_stream = _stream()

        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if func is torch.Tensor.copy_ and {
                args[0].is_cuda,
                getattr(args[1], "is_cuda", None),
            } == {True, False}:
                checker.copy(*args[:2], self._compute_stream)
            return func(*args, **kwargs or {})

    context = torch.cuda.StreamContext
    enter, leave = context.__enter__, context.__exit__

    def entering(self: Any) -> None:
        self.copies = Copies().__enter__()
        enter(self)

    def leaving(self: Any, *error: Any) -> None:
        leave(self, *error)
        self.copies.__exit__(*error)

    context.__enter__, context.__exit__ = entering, leaving


def watch_graphs(output_code: ModuleType) -> None:
    call: Callable[..., Any] = output_code.CompiledFxGraph.__call__

    def watched(graph: Any, inputs: list[Any]) -> Any:
        # The graph frees its inputs as it goes, so nothing here may hold them.
        if given := weakref.WeakSet(_storages_of(inputs)):
            checker.touch(_storages_of(inputs), "a graph's read", writes=False)
        results = call(graph, inputs)
        if made := [each for each in _storages_of(results) if each not in given]:
            checker.touch(made, "a graph's write", writes=True)
        return results

    output_code.CompiledFxGraph.__call__ = watched


def _storages_of(values: Iterable[Any]) -> list[Any]:
    torch = sys.modules["torch"]
    plain = (each for each in values if type(each) in (torch.Tensor, torch.nn.Parameter))
    return [
        each.untyped_storage() for each in plain if each.is_cuda and each.layout == torch.strided
    ]


def _stream() -> int:
    return sys.modules["torch"]._C._cuda_getCurrentRawStream(0)
