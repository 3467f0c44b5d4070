"""The bytes that each kernel reads and writes, worked out from sizes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from . import library

aten = torch.ops.aten

# These read only as much of their first argument as they return.
GATHERS = {aten.embedding, aten.gather, aten.index, aten.index_select, aten.nll_loss_forward}
# These write only as much of it as they are given.
SCATTERS = {aten.scatter_, aten.scatter_add_, aten.index_put_, aten.index_add_, aten.index_copy_}
# The place of an argument that is passed for its shape, or to be overwritten.
UNREAD = {
    **dict.fromkeys([aten.copy_, aten.fill_, aten.zero_, aten.bernoulli_, aten.uniform_], 0),
    **dict.fromkeys([aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like], 0),
    **dict.fromkeys([aten.new_zeros, aten.new_ones, aten.new_full], 0),
    aten.nll_loss_backward: 1,
}


class Kernel(NamedTuple):
    name: str
    is_triton: bool
    nbytes: int
    shapes: list[torch.Size]  # Of its tensors, and those of the operators that it is part of.


@contextlib.contextmanager
def recording_kernels() -> Iterator[list[Kernel]]:
    """Lists Inductor's Triton kernels, and the ATen operators that launch something.

    Compile beforehand, and measure memory apart: under a dispatch mode autograd reuses less.
    """
    recorder, run = _Recorder(), CachingAutotuner.run

    def recorded_run(kernel: CachingAutotuner, *args: Any, **kwargs: Any) -> Any:
        recorder.record(kernel.fn.__name__, True, _triton_bytes(kernel, args), args)
        return run(kernel, *args, **kwargs)

    with mock.patch.object(CachingAutotuner, "run", recorded_run), recorder:
        yield recorder.kernels


class _Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.kernels: list[Kernel] = []
        self._callers: list[Any] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def record(self, name: str, is_triton: bool, nbytes: int, values: Any) -> None:
        shapes = [tensor.shape for tensor in _tensors((values, self._callers))]
        self.kernels.append(Kernel(name, is_triton, nbytes, shapes))

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(operator, torch._ops.OpOverload):
            return operator(*args, **kwargs)
        if _calls_others(operator) and _tensors((args, kwargs)):
            return self._enter(operator, args, kwargs)
        before = library.launches()
        result = operator(*args, **kwargs)
        if library.launches() > before:
            nbytes = _aten_bytes(operator, args, kwargs, result)
            self.record(str(operator), False, nbytes, (args, kwargs, result))
        return result

    def _enter(self, operator: Any, args: Sequence[Any], kwargs: Any) -> Any:
        self._callers.append((args, kwargs))
        try:
            with self:
                cuda = torch.DispatchKeySet(torch.DispatchKey.CUDA)
                return operator.redispatch(cuda, *args, **kwargs)
        finally:
            self._callers.pop()


def _calls_others(operator: Any) -> bool:
    # Composite operators arrive whole from inside a custom operator, where autograd is off.
    return operator.namespace != "aten" or torch._C._dispatch_has_kernel_for_dispatch_key(
        operator.name(), "CompositeImplicitAutograd"
    )


def _triton_bytes(kernel: CachingAutotuner, args: Sequence[Any]) -> int:
    # Inductor's own figure knows which slices are read. A user's kernel has none.
    gigabytes = kernel.inductor_meta.get("kernel_num_gb")
    return _bytes(args) if gigabytes is None else round(gigabytes * 1e9)


def _aten_bytes(operator: Any, args: Sequence[Any], kwargs: Any, result: Any) -> int:
    inputs = [*args, *(value for name, value in kwargs.items() if name != "out")]
    packet = operator.overloadpacket
    if packet in SCATTERS:
        return 2 * _bytes(inputs[1:])
    if packet in GATHERS:
        inputs[0] = result
    if packet in UNREAD:
        del inputs[UNREAD[packet]]
    return _bytes(inputs) + _bytes(result)


def _bytes(values: Any) -> int:
    """A broadcast dimension is read once."""
    total = 0
    for tensor in _tensors(values):
        sizes = [size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step]
        total += torch.Size(sizes).numel() * tensor.itemsize
    return total


def _tensors(values: Any) -> list[torch.Tensor]:
    return [v for v in tree_leaves(values) if isinstance(v, torch.Tensor) and v.is_cuda]
