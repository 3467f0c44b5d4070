"""What generated code allocates, found by running it on fake tensors.

The model may guess one of Inductor's choices wrong, and so miss a whole buffer. A budget has to
hold, so it takes the figures of each variant that a step runs from the variant's own code.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from .. import _torch
from ..graph.nodes import bind
from ..graph.storage import storage_of
from ..ops.dispatch import EagerMode
from ..ops.formulas import Arguments
from ..ops.registry import KERNEL_COPIES, SCRATCH, name_of_op
from .lifetimes import END, Amount, allocated


def trace_allocations(
    code: Any, inputs: Sequence[Any], owned: Collection[int] = ()
) -> list[Amount] | None:
    """The changes to the bytes that are alive at the start. Those of `owned` inputs can be freed.

    None if the code cannot be followed without data.
    """
    fake_mode = _torch.TracingContext.get().fake_mode
    call = _torch.wrapper.without_kernels(code, fake_mode)
    if call is None:
        return None
    with _torch.wrapper.without_guards(fake_mode):
        fresh = list(map(_unshared, inputs))
        # A saved tensor has no other owner than the list, which the code empties.
        borrowed = [value for index, value in enumerate(fresh) if index not in owned]
        watcher = _Watcher(borrowed, (fresh[index] for index in owned))
        try:
            with watcher:
                call(fresh)
        except (_torch.GuardOnData, _torch.fake_tensors.DataDependentOutputException):
            return None
    return watcher.amounts


class _Watcher(EagerMode):
    """Each operator is a turn."""

    def __init__(self, borrowed: Sequence[Any], owned: Any) -> None:
        super().__init__()
        self.amounts: list[Amount] = []
        self._turn = 0
        self._borrowed = {storage_of(tensor) for tensor in borrowed if torch.is_tensor(tensor)}
        self._alive = {storage_of(tensor): _bytes_of(tensor) for tensor in owned}

    def call(self, op: Any, args: Any, kwargs: Any) -> Any:
        self._turn += 1
        later = range(self._turn, END)
        for storage in [storage for storage in self._alive if storage.expired()]:
            self.amounts.append((functools.partial(self._alive.pop(storage), -1), later))
        result = op(*args, **kwargs)
        for tensor in _torch.pytree.tree_leaves(result):
            storage = storage_of(tensor) if isinstance(tensor, torch.Tensor) else None
            if storage is not None and storage not in self._borrowed and storage not in self._alive:
                self._alive[storage] = _bytes_of(tensor)
                self.amounts.append((self._alive[storage], later))
        if op is _torch.run_with_rng_state or op is _torch.run_and_save_rng_state:
            op, *args = args[op is _torch.run_with_rng_state :]
        if (name := name_of_op(op)) in SCRATCH or name in KERNEL_COPIES:
            given = _torch.pytree.tree_map(_unshared, bind(op, args, kwargs) | {"result": result})
            self.amounts.append((functools.partial(_inside, name, given), later[:1]))
        return result


def _unshared(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)


def _bytes_of(tensor: torch.Tensor) -> Callable[..., int]:
    return functools.partial(_allocated, tensor.untyped_storage().nbytes(), tensor.device)


def _allocated(size: Any, device: torch.device, sign: int = 1) -> int:
    return sign * allocated(_torch.sizes.example_size(size), device)


def _inside(name: str, call: Arguments) -> int:
    """What a kernel takes for itself. The rules go by name, so that this can be stored."""
    return sum(table[name](call) for table in (SCRATCH, KERNEL_COPIES) if name in table)
