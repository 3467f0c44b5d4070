"""Real values for operators on the simulated device, whose memory is the host's."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map


def on_host(value: Any) -> Any:
    """For a CUDA tensor, a CPU tensor over the same bytes. For a CUDA device, the CPU."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    if not _is_on_device(value):
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    storage = value.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    flat = torch.frombuffer(memory, dtype=value.dtype, count=len(memory) // value.itemsize)
    return flat.as_strided(value.shape, value.stride(), value.storage_offset())


def _is_on_device(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cuda


class ComputeOnHost(TorchDispatchMode):
    """CUDA's kernel gives each result its layout, and the CPU's kernel fills it."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}

        def compute() -> Any:
            return operator(*tree_map(on_host, args), **tree_map(on_host, kwargs))

        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        if operator._schema.is_mutable:
            # CUDA's kernel may clear or copy over what the CPU's has yet to read, so it is skipped.
            inputs = tree_leaves((args, kwargs))
            hosted_args, hosted_kwargs = hosted = tree_map(on_host, (args, kwargs))
            originals = {id(h): i for h, i in zip(tree_leaves(hosted), inputs, strict=True)}
            result = operator(*hosted_args, **hosted_kwargs)
            return tree_map(lambda value: _returned(value, originals), result)
        result = operator(*args, **kwargs)
        if any(map(_is_on_device, tree_leaves(result))):
            for place, value in zip(tree_leaves(result), tree_leaves(compute()), strict=True):
                if _is_on_device(place) and value is not None:
                    on_host(place).copy_(value)
        return result


def _returned(value: Any, originals: dict[int, Any]) -> Any:
    if isinstance(value, torch.Tensor) and id(value) not in originals:
        raise NotImplementedError("an operator both writes to an argument and makes a new tensor")
    return originals.get(id(value), value)
