"""The tensors of eager code, each with the operator that would compute it again."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.utils.weak import TensorWeakRef

from ... import _torch
from ...graph.nodes import in_postorder
from ...graph.storage import storage_of
from ...liveness.lifetimes import allocated


class Layout(NamedTuple):
    """Where a tensor lies in its storage."""

    dtype: torch.dtype
    offset: int
    shape: Sequence[int]
    strides: Sequence[int]

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        return Layout(tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())

    def over(self, memory: Tensor) -> Tensor:
        if memory.dtype == self.dtype:
            return memory.as_strided(self.shape, self.strides, self.offset)
        return memory.new_empty(0, dtype=self.dtype).set_(memory.untyped_storage(), *self[1:])


@dataclass
class TapedTensor:
    value: "Value"
    layout: Layout


class Recipe(NamedTuple):
    op: Any
    args: Any  # With a `TapedTensor` in the place of each tensor, as in `kwargs`.
    kwargs: Any
    operands: Sequence["Value"]


class Value:
    """What a storage holds between two writes. It keeps no memory alive by itself."""

    def __init__(
        self, tensor: Tensor, recipe: Recipe | None = None, ancestors: Sequence["Value"] = ()
    ) -> None:
        base = _torch.state.with_base(tensor)[-1]
        self.recipe, self.ancestors, self.position = recipe, ancestors, _torch.state.position_of()
        self.nbytes = allocated(tensor.untyped_storage().nbytes(), tensor.device)
        self.storage = storage_of(tensor)
        self.parameter = id(base) if isinstance(base, nn.Parameter) else None
        # With no recipe it can be read only while a tensor still has it.
        self.source: Callable[[], Tensor | None] | None = None if recipe else TensorWeakRef(base)
        self.version = _torch.state.version_of(base)
        self.read_at = 0  # Past the position of the first node that has it recomputed.
        self.holder: Callable[[], Holder | None] = lambda: None

    def needs(self) -> Sequence["Value"]:
        return self.recipe.operands if self.recipe else ()


class Holder:
    """Keeps a value for backward. While `tensor` is None, that is recomputed when it is read."""

    def __init__(self, value: Value, tensor: Tensor) -> None:
        self.value, value.holder = value, weakref.ref(self)
        self.tensor: Tensor | None = _torch.state.alias_of(tensor)
        self.device, self._version = tensor.device, _torch.state.version_of(tensor)
        self.roots: Sequence[Holder] = ()  # What it is recomputed from.
        self.read_at = 0  # The position of the first node of backward that reads it.
        self.credit: float = 0  # As a root: the bytes that are recomputed from each of its own.
        self.is_private = self.is_offered = False

    @property
    def is_changed(self) -> bool:
        """FSDP frees a weight by emptying its storage."""
        if self.tensor is None:
            return False
        is_emptied = self.tensor.untyped_storage().nbytes() == 0 < self.value.nbytes
        return is_emptied or _torch.state.version_of(self.tensor) != self._version

    def made_private(self) -> Iterator[Tensor]:
        """Before someone else can write to it. It yields the copy, if it needs one."""
        if self.tensor is not None and not (self.is_private or self.is_changed):
            memory = self.tensor.untyped_storage().clone()
            self._keep(copy := self.tensor.new_empty(0).set_(memory))
            self.is_private = True
            yield copy

    def read(self) -> Tensor:
        if self.tensor is None:
            return self._replayed()
        if self.is_changed:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: backward reads it to recompute eager code for memory_budget"
            )
        return self.tensor

    def _keep(self, tensor: Tensor) -> None:
        self.tensor, self._version = tensor, _torch.state.version_of(tensor)

    def _replayed(self) -> Tensor:
        """What other holders lack is left with them, unless backward frees nothing."""
        made: dict[Value, Tensor] = {}

        def lacking(value: Value) -> Sequence[Value]:
            holder = value.holder()
            return value.needs() if holder is None or holder.tensor is None else ()

        def given(arg: Any) -> Any:
            return arg.layout.over(made[arg.value]) if isinstance(arg, TapedTensor) else arg

        with torch.no_grad(), _torch.without_autocast():
            for value in in_postorder([self.value], lacking):
                holder = value.holder()
                if holder is not None and holder.tensor is not None:
                    made[value] = holder.read()
                    continue
                assert value.recipe is not None
                op, *call = value.recipe[:3]
                args, kwargs = map_aggregate(call, given)
                made[value] = op(*args, **kwargs)
                if holder is not None and not _torch.backward_retains_graph():
                    holder._keep(made[value])
        return made[self.value]


def save_through(slot: Any, holder: Holder) -> None:
    """Have autograd get a tensor that it has saved from the holder."""
    layout = Layout.of(slot.data)
    slot.register_hooks(lambda _: (holder, layout), _unpack)


def _unpack(packed: tuple[Holder, Layout]) -> Tensor:
    return packed[1].over(packed[0].read())
