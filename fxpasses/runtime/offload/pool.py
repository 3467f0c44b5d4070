"""The pinned memory of a `host_budget`.

Slabs are pinned once, and lent out by the byte in as many parts as it takes. So no size rounds up,
and what one length has used serves any other.
"""

import collections
import functools
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ... import config
from ...config import constants_for
from ...errors import FxPassesError, HostMemoryError
from ...liveness.lifetimes import allocated
from ...plan import Bus, Host
from ...planning.budget import Budget, format_bytes
from ..free_memory import free_on_host
from .bus import multiplications_per_byte_copied

ON_A_CPU = (
    "host_budget moves activations from a CUDA device to the host's memory, but this runs on the "
    "{} device. Leave host_budget out, or move the model to a GPU. To size a step without one, "
    "use fxpasses.explain on the meta device"
)


@dataclass(eq=False)
class Lease:
    """It goes back to its pool when it dies."""

    parts: list[Tensor]
    nbytes: int  # As the device's allocator and the plan count it.


class PinnedPool:
    def __init__(self, budget: Budget, device: torch.device) -> None:
        self.budget, self.device = budget, device
        # It is measured once, or a rank that came late would share only what the others had left.
        self._limit = (
            budget if isinstance(budget, int) else int(config.PINNED_SHARE * free_on_host())
        )
        share = self._limit // config.FEWEST_SLABS
        self._slab_bytes = min(config.LARGEST_SLAB_BYTES, 1 << max(0, share.bit_length() - 1))
        self._slabs: list[Tensor] = []
        # Ranges of all slabs laid end to end. A finalizer may add to them at any time.
        self._free = collections.deque[range]()
        self._lock = threading.RLock()

    @property
    def pinned_bytes(self) -> int:
        return len(self._slabs) * self._slab_bytes

    @functools.cached_property
    def bus(self) -> Bus:
        constants = constants_for(self.device)
        per_byte = constants.multiplications_per_byte_offloaded
        if self.device.type == "cuda" and self.host().limit:
            lease = self.take(min(self._slab_bytes, config.PROBED_BYTES))
            per_byte = multiplications_per_byte_copied(lease.parts[0], self.device)
        return Bus(per_byte, config.LAUNCHES_OF_A_COPY * constants.multiplications_per_launch)

    def host(self, held: int = 0) -> Host:
        """For a step that has so many bytes in this pool already."""
        with self._lock:
            growth = self._growth()
            if not isinstance(self.budget, int):
                growth = min(growth, int(config.PINNED_SHARE * free_on_host(ranks=1)))
            growth = growth // self._slab_bytes * self._slab_bytes
            return Host(self._idle_bytes() + growth + held, self.budget == "min")

    def reserve(self, nbytes: int) -> None:
        """Have so many bytes idle, so that a step which cannot have them fails before it runs."""
        with self._lock:
            while (lacking := nbytes - self._idle_bytes()) > 0:
                self._slabs.append(self._new_slab(lacking))
                self._free.append(range(self.pinned_bytes - self._slab_bytes, self.pinned_bytes))

    def take(self, nbytes: int) -> Lease:
        with self._lock:
            self.reserve(counted := allocated(nbytes, self.device))
            taken, lacking = [], counted
            for free in _merged(self._free.popleft() for _ in range(len(self._free))):
                taken += [free[:lacking]] if lacking else []
                self._free.extend(filter(None, [free[lacking:]]))
                lacking = max(0, lacking - len(free))
        lease = Lease(list(self._parts(taken, nbytes)), counted)
        weakref.finalize(lease, self._free.extend, taken).atexit = False
        return lease

    def _parts(self, ranges: Sequence[range], nbytes: int) -> Iterator[Tensor]:
        for left in ranges:
            while left and nbytes:
                slab, start = divmod(left.start, self._slab_bytes)
                size = min(len(left), self._slab_bytes - start, nbytes)
                yield self._slabs[slab][start : start + size]
                left, nbytes = left[size:], nbytes - size

    def _idle_bytes(self) -> int:
        return sum(map(len, tuple(self._free)))

    def _growth(self) -> int:
        """The bytes that it may still pin. A process's devices share a budget."""
        pinned = sum(pool.pinned_bytes for pool in [*_pools.values()] if pool.budget == self.budget)
        return max(0, self._limit - pinned)

    def _new_slab(self, lacking: int) -> Tensor:
        start = (
            f"host_budget={self.budget!r}: the step is planned to pin "
            f"{format_bytes(self.pinned_bytes + lacking)} of the host's memory, but"
        )
        if max(lacking, self._slab_bytes) > self._growth():
            raise HostMemoryError(f"{start} another step has taken the room since")
        # Linux would end the process, and not refuse the memory.
        if lacking > (free := free_on_host(ranks=1)):
            raise HostMemoryError(
                f"{start} only {format_bytes(self.pinned_bytes + free)} is free. Give a smaller "
                'host_budget, or "auto"'
            )
        try:
            with torch.inference_mode(False):
                pins = self.device.type == "cuda"
                return torch.empty(
                    self._slab_bytes, dtype=torch.uint8, device="cpu", pin_memory=pins
                )
        except RuntimeError as error:
            got = format_bytes(self.pinned_bytes)
            raise HostMemoryError(f"{start} the system refused more than {got}: {error}") from error


def _merged(ranges: Iterable[range]) -> list[range]:
    found: list[range] = []
    for each in sorted(ranges, key=lambda each: each.start):
        start = found.pop().start if found and found[-1].stop == each.start else each.start
        found.append(range(start, each.stop))
    return found


_pools = weakref.WeakValueDictionary[tuple[Budget, torch.device], PinnedPool]()


def pool_for(budget: Budget | None, device: torch.device) -> PinnedPool | None:
    """Graphs that are compiled apart share one if they have the same budget and device."""
    if budget is None or not _has_a_host(device):
        return None
    pool = _pools.get((budget, device))
    return pool or _pools.setdefault((budget, device), PinnedPool(budget, device))


def check_can_offload(device: torch.device) -> None:
    """Where a GPU is in use, this may be a small part of a step that offloads elsewhere."""
    if _has_a_host(device):
        return
    if not torch.cuda.is_initialized():
        raise FxPassesError(ON_A_CPU.format(device.type))
    warnings.warn(ON_A_CPU.format(device.type), stacklevel=1)


def _has_a_host(device: torch.device) -> bool:
    is_known = device.type in ("cpu", "cuda", "meta")
    return is_known and constants_for(device).multiplications_per_byte_offloaded > 0
