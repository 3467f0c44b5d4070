"""Keeping each copy that stands for a view in step with its base."""

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from .. import _torch
from ..errors import UnsafeRewriteError
from ..graph.describe import running_source
from ..graph.strides import may_overlap
from ..ops.dispatch import is_plain


class _Place:
    """Where a tensor's elements lie. It does not keep them alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.storage = weakref.ref(tensor.untyped_storage())
        self._dtype = tensor.dtype
        self._geometry = (tensor.storage_offset(), tensor.shape, tensor.stride())
        self._lazy_bits = (tensor.is_conj(), tensor.is_neg())

    def tensor(self) -> torch.Tensor:
        storage = self.storage()
        assert storage is not None
        tensor = torch.empty(0, dtype=self._dtype, device=storage.device)
        tensor.set_(storage, *self._geometry)
        _torch.state.set_lazy_bits(tensor, *self._lazy_bits)
        return tensor


@dataclass(eq=False)
class _Link:
    base: _Place
    copy: _Place
    source: str
    overlaps: bool
    # Compiled code writes without telling any dispatch mode, but it does count its writes.
    counter: torch.Tensor
    version: int
    expected_writes: int = 0
    # Held where writes must travel through the base to reach another copy.
    held_base: torch.UntypedStorage | None = None

    def missed_a_write(self) -> bool:
        count = _torch.state.version_of(self.counter) - self.version
        missed = count > self.expected_writes
        if count:
            self.version, self.expected_writes = self.version + count, 0
        return missed


class Copies:
    """The links between bases and copies that are both still alive. They form trees."""

    def __init__(self) -> None:
        self._links: dict[_Link, list[weakref.ref[torch.UntypedStorage]]] = {}
        self._missed: list[str] = []
        _every_set.add(self)

    def __bool__(self) -> bool:
        return bool(self._links or self._missed)

    def add(self, base: torch.Tensor, copy: torch.Tensor, source: str) -> None:
        counter = base.new_empty(0) if base.is_inference() else _torch.state.version_probe(base)
        version = _torch.state.version_of(counter)
        link = _Link(_Place(base), _Place(copy), source, may_overlap(base), counter, version)
        storage = base.untyped_storage()
        for other in list(self._links):
            if other.base.storage() is storage:
                link.held_base = other.held_base = storage
            elif other.copy.storage() is storage:
                link.held_base = storage
        owner, weak_link = weakref.ref(self), weakref.ref(link)

        def drop(_: object) -> None:
            copies, dead = owner(), weak_link()
            if copies is None or dead is None or copies._links.pop(dead, None) is None:
                return
            if dead.base.storage() is not None and dead.missed_a_write():
                copies._missed.append(dead.source)

        self._links[link] = [weakref.ref(end.untyped_storage(), drop) for end in (base, copy)]

    def check_for_unseen_writes(self) -> None:
        self._missed += [link.source for link in list(self._links) if link.missed_a_write()]
        if self._missed:
            source, self._missed = self._missed[0], []
            raise _missed_write(source)

    def refuse_unsafe_write(self, written: torch.Tensor) -> None:
        for link, from_copy in self._reached_from(written):
            if _torch.tracing.in_aot_runtime():
                # The graph has already computed with the other side's old values.
                raise _missed_write(link.source)
            if from_copy and link.overlaps:
                raise UnsafeRewriteError(
                    f"{running_source()}: this writes through the view made at {link.source}, "
                    "whose base has overlapping elements (as after expand). "
                    "Call .contiguous() before the view."
                )

    def links(self, tensor: torch.Tensor) -> bool:
        return any(self._reached_from(tensor))

    def expect_write(self, written: torch.Tensor) -> None:
        for link, _ in self._reached_from(written):
            link.expected_writes += 1

    def pass_on(self, written: torch.Tensor) -> None:
        for link, from_copy in self._reached_from(written):
            fresh, stale = (link.copy, link.base) if from_copy else (link.base, link.copy)
            stale.tensor().copy_(fresh.tensor())
            link.expected_writes += 1

    def _reached_from(self, written: torch.Tensor) -> Iterator[tuple[_Link, bool]]:
        """Each link that a write must cross, nearest first, and whether from copy to base."""
        storages, crossed = [written.untyped_storage()], set()
        for storage in storages:
            for link in list(self._links):
                base, copy = link.base.storage(), link.copy.storage()
                if link in crossed or base is None or copy is None:
                    continue
                if storage is base or storage is copy:
                    crossed.add(link)
                    storages.append(base if storage is copy else copy)
                    yield link, storage is copy


_every_set: weakref.WeakSet[Copies] = weakref.WeakSet()


def keeps_copies() -> bool:
    """Whether any copy is being kept in step."""
    return any(_every_set)


def any_linked(values: Iterable[object]) -> bool:
    """Whether one of `values` is a copy that is being kept in step, or the base of one."""
    active = [copies for copies in _every_set if copies] if _every_set else ()
    return any(copies.links(value) for copies in active for value in values if is_plain(value))


def _missed_write(source: str) -> UnsafeRewriteError:
    return UnsafeRewriteError(
        f"{source}: this view had to be copied, and then compiled code wrote to it or to its "
        'base, so the other missed the write. Compile with backend="fxpasses", or make the base '
        "contiguous first."
    )
