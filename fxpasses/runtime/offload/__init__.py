"""Moving what a segment has saved to the host's memory, and back for its backward.

Storages move whole, so each view comes back with its base, its strides and its bits.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import TensorWeakRef

from ... import _torch
from ...graph.storage import storage_of
from .bus import Copy, current_stream, on_stream
from .pool import Lease, PinnedPool


class _View(NamedTuple):
    """A saved tensor, with all that it has beside its storage."""

    tensor: TensorWeakRef
    layout: tuple[int, Sequence[int], Sequence[int]]  # The offset, the shape and the strides.
    lazy_bits: tuple[bool, bool]


class _Stored(NamedTuple):
    lease: Lease
    nbytes: int
    views: dict[int, _View]  # By slot.


class Offloaded:
    """What one run of a segment has on the host. That copy stays until this dies.

    It is made in forward, on the stream on which autograd will also run the segment's backward.
    """

    def __init__(self, pool: PinnedPool) -> None:
        self._pool, self._stream = pool, current_stream(pool.device)
        self._stored: list[_Stored] = []
        self._copy: Copy | None = None
        self._is_back = False

    @property
    def nbytes(self) -> int:
        return sum(each.lease.nbytes for each in self._stored)

    def send(self, tensors: Mapping[int, Tensor]) -> None:
        """By slot. They are empty at once, and their memory is free after `wait`."""
        self.evict()
        by_storage: dict[Any, dict[int, Tensor]] = defaultdict(dict)
        for slot, tensor in tensors.items():
            if tensor.numel() and tensor.device == self._pool.device:
                by_storage[storage_of(tensor)][slot] = tensor
        stored, pairs = [], list[tuple[Tensor, Tensor]]()
        with torch.inference_mode(False):  # A later graph that runs in it may need the room.
            for group in by_storage.values():
                source = _as_bytes(next(iter(group.values())))
                lease, views = self._pool.take(len(source)), {}
                pairs += zip(lease.parts, source.split([*map(len, lease.parts)]), strict=True)
                for slot, each in group.items():
                    layout = int(each.storage_offset()), each.shape, each.stride()
                    views[slot] = _View(
                        TensorWeakRef(each), layout, (each.is_conj(), each.is_neg())
                    )
                stored.append(_Stored(lease, len(source), views))
            self._copy = Copy(pairs, self._stream, self._pool.device) if pairs else None
            self._stored += stored
            self._empty()

    def reload(self) -> None:
        """Start the copy back. The tensors must not be read before `wait`."""
        if self._is_back or not self._stored:
            return
        self.wait()
        device, pairs, aliases = self._pool.device, list[tuple[Tensor, Tensor]](), []
        with on_stream(self._stream, device):  # The allocator reuses a block on its own stream.
            for lease, nbytes, views in self._stored:
                if not (alive := _alive(views)):
                    continue
                target = torch.empty(nbytes, dtype=torch.uint8, device=device)
                pairs += zip(target.split([*map(len, lease.parts)]), lease.parts, strict=True)
                for tensor, view in alive:
                    alias = tensor.new_empty(0).set_(target.untyped_storage(), *view.layout)
                    _torch.state.set_lazy_bits(alias, *view.lazy_bits)
                    aliases.append((tensor, alias))
        self._copy, self._is_back = Copy(pairs, self._stream, device), True
        for tensor, alias in aliases:
            tensor.data = alias

    def wait(self) -> None:
        if self._copy is not None:
            self._copy.wait()

    def evict(self) -> None:
        """Have nothing on the device, and nothing on its way."""
        self.wait()
        if self._is_back:
            self._empty()

    def forget(self, slots: Collection[int]) -> None:
        """Those that will be recomputed after all."""
        self.evict()
        for _, _, views in self._stored:
            for slot in views.keys() & slots:
                del views[slot]
        self._stored = [each for each in self._stored if each.views]

    def _empty(self) -> None:
        for tensor, _ in (pair for each in self._stored for pair in _alive(each.views)):
            tensor.data = tensor.new_empty(0)
        self._is_back = False


def _alive(views: Mapping[int, _View]) -> list[tuple[Tensor, _View]]:
    return [(tensor, view) for view in views.values() if (tensor := view.tensor()) is not None]


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
