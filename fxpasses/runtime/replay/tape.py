"""Recording eager operators from a gather on, and finding what autograd has saved of them."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.fx.node import map_aggregate
from torch.utils.weak import TensorWeakRef

from ... import _torch, config
from ...graph.storage import storage_of
from ...liveness.lifetimes import END
from ...ops.dispatch import allocates, is_plain, written_tensors
from ...ops.registry import PURE, STARTING_REPLAYS, name_of_op
from .values import Holder, Layout, Recipe, TapedTensor, Value, save_through

_SEEN = "fxpasses_seen"


class Tape:
    """For one compiled call. Each stretch of eager code between its graphs starts afresh."""

    def __init__(self) -> None:
        self._start = _torch.state.position_of()
        self._values: dict[Any, Value] = {}  # By storage, as are the next two.
        self._saved: set[Any] = set()
        self._roots: dict[Any, weakref.WeakSet[Holder]] = defaultdict(weakref.WeakSet)

    def before_writing(self, tensors: Iterable[Tensor]) -> Iterator[Tensor]:
        """Yields the private copies that this takes."""
        for storage in map(storage_of, tensors):
            if (value := self._values.pop(storage, None)) is not None:
                value.source = None
            # What FSDP writes to a weight is that weight again, into memory that has lost it.
            for root in (n for n in self._roots.pop(storage, ()) if n.value.parameter is None):
                yield from root.made_private()

    def can_recompute(self, tensor: Tensor) -> bool:
        value = self._values.get(storage_of(tensor)) if self._values else None
        return value is not None and value.recipe is not None

    def record(
        self, op: Any, args: Any, kwargs: Any, operands: Sequence[Tensor], result: Any
    ) -> None:
        goes_on = name_of_op(op) in STARTING_REPLAYS.names or any(map(self.can_recompute, operands))
        # A kernel that no operator shows may fill what is made without gradients.
        if not (goes_on and torch.is_grad_enabled() and _is_pure(op) and _is_usual(result)):
            return
        values: dict[Value | None, None] = {}

        def taped(arg: Any) -> Any:
            if not isinstance(arg, Tensor):
                return arg
            values[value := self._value_of(arg) if _is_usual(arg) else None] = None
            if (
                value
                and not arg.is_floating_point()
                and value.nbytes * config.NARROWING <= result.nbytes
            ):
                value.source = lambda: arg  # Indices seldom outlive their gather by themselves.
            return value and TapedTensor(value, Layout.of(arg))

        call: Any = map_aggregate((args, kwargs), taped)
        read = list(filter(None, values))
        chain = {each: None for value in read for each in (*value.ancestors, value)}
        is_exact = result.is_floating_point() and not written_tensors(op, args, kwargs)
        if len(chain) < config.LONGEST_REPLAY and is_exact and None not in values:
            recipe = Recipe(op, call[0], call[1], read)
            self._values[storage_of(result)] = Value(result, recipe, list(chain))

    def saved_for(self, tensors: Iterable[Tensor]) -> Iterator[Holder]:
        """What is recomputable of all that the nodes behind these have saved, and is new."""

        def is_new(node: Any) -> bool:
            is_own = node is not None and self._start <= _torch.state.position_of(node) < END
            return is_own and _SEEN not in node.metadata

        bases = (_torch.state.with_base(n)[-1] for n in tensors if self._values and n.requires_grad)
        nodes: list[Any] = [base.grad_fn for base in bases]
        found = []
        for node in nodes:
            if is_new(node):
                node.metadata[_SEEN] = True
                found.append((_torch.state.position_of(node), node))
                nodes += [earlier for earlier, _ in node.next_functions]
        slots = []
        for position, node in found:
            if isinstance(node, BackwardCFunction):  # Its own kernels may have written unseen.
                self._values = {k: n for k, n in self._values.items() if n.position > position}
            slots += [
                (n, storage_of(n.data), position)
                for n in _torch.state.saved_slots(node)
                if is_plain(n.data)
            ]
        self._saved.update(storage for _, storage, _ in slots)
        for slot, storage, position in slots:
            value = self._values.get(storage)
            if value and value.recipe and (holder := self._holder_for(slot.data)):
                save_through(slot, holder)
                holder.read_at = max(holder.read_at, position)
                yield holder

    def is_free(self, root: Holder) -> bool:
        """Whether it would be alive without the tape."""
        return root.value.parameter is not None or root.value.storage in self._saved

    def stretch_ends(self) -> None:
        self._values = {}

    def call_ends(self) -> Iterator[Tensor]:
        """Yields private copies of the roots that the caller could write to with no error."""
        for storage, roots in self._roots.items():
            for root in roots:
                is_large_weight = (
                    root.value.parameter and root.value.nbytes > config.NEGLIGIBLE_BYTES
                )
                if root.tensor is None or storage in self._saved or is_large_weight:
                    continue
                if _torch.state.holders_of(root.tensor) > len(roots):
                    yield from root.made_private()

    def _value_of(self, tensor: Tensor) -> Value:
        """NumPy can write unseen to a storage that it has made fixed in size."""
        found = self._values.get(storage := storage_of(tensor))
        if found is None or (found.recipe and not tensor.untyped_storage().resizable()):
            self._values[storage] = found = Value(tensor)
        return found

    def _holder_for(self, saved: Tensor) -> Holder | None:
        if (value := self._value_of(saved)).recipe is None:
            return None
        if (holder := value.holder()) is not None:
            return holder
        roots = [self._root(each) for each in value.ancestors if each.recipe is None]
        if None in roots:
            return None
        holder = Holder(value, saved)
        holder.roots = list(filter(None, roots))
        return holder

    def _root(self, value: Value) -> Holder | None:
        if (holder := value.holder()) is None:
            source = value.source() if value.source else None
            if source is None or _torch.state.version_of(source) != value.version:
                return None
            self._roots[value.storage].add(holder := Holder(value, source))
            value.source = TensorWeakRef(source)
        return None if holder.is_changed else holder


def _is_pure(op: Any) -> bool:
    name = name_of_op(op)
    is_known = allocates(op) and (op.namespace == "aten" or name in PURE.names)
    return is_known and "empty" not in name and torch.Tag.nondeterministic_seeded not in op.tags


def _is_usual(value: object) -> bool:
    """Whether its storage and its layout tell all of it."""
    return is_plain(value) and not (
        value.is_conj() or value.is_neg() or value.is_inference() or value.is_meta
    )
