"""An operator's schema and kernels."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .symbols import load


def schema(op: Any) -> Any:
    return op._schema


def is_composite(op: Any) -> bool:
    """Whether `op` is written in terms of other operators, and may return what they return."""
    key = torch.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(key)


def has_batching_rule(op: Any) -> bool:
    """Without one, `vmap` calls the kernel on each sample's slice."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    # The last has the rules of random operators.
    keys = "FuncTorchBatched", "FuncTorchBatchedDecomposition", "FuncTorchVmapMode"
    return any(has_kernel(op.name(), key) for key in keys)


def default_overload(custom_op: Any) -> Any:
    return custom_op._opoverload


def call_kernel(op: Any, device: torch.device, args: Any, kwargs: Any) -> Any:
    """Run the kernel itself, so that an active dispatch mode sees only the calls that it makes."""
    key = getattr(torch.DispatchKey, torch._C._dispatch_key_for_device(device.type))
    return op.redispatch(torch.DispatchKeySet(key), *args, **kwargs)


@contextlib.contextmanager
def differentiable_on_meta() -> Iterator[None]:
    """While tracing, a composite operator that has a meta kernel in Python gets no gradient."""
    keys = torch.DispatchKey
    composite = {
        op: op.py_kernels[keys.Meta]
        for table in load("decomposition_tables").values()
        for op in table
        if isinstance(op, load("OpOverload"))
        and keys.Meta in op.py_kernels
        and op.has_kernel_for_dispatch_key(keys.CompositeImplicitAutograd)
    }
    for op in composite:
        del op.py_kernels[keys.Meta]
        op._dispatch_cache.clear()
    try:
        yield
    finally:
        for op, kernel in composite.items():
            op.py_impl(keys.Meta)(kernel)
