"""What an eager operator is about to allocate, found on the meta device."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ... import _torch
from ...liveness.lifetimes import allocated
from ...ops.dispatch import allocates, is_plain, plain_tensors


class _Like(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def bytes_of_results(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Mapping[torch.device, int]:
    """Empty for a view, a write, and an operator whose results' sizes depend on data."""
    if not (allocates(op) and op.namespace == "aten" and _returns_tensors(op)):
        return {}
    named = tuple((name, _key(value)) for name, value in kwargs.items())
    return _on_meta(op, _key(args), named)


@functools.cache
def _returns_tensors(op: Any) -> bool:
    results = _torch.operators.schema(op).returns
    return bool(results) and all("Tensor" in str(each.type) for each in results)


def _key(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _Like(value.shape, value.dtype, value.device) if is_plain(value) else NotImplemented
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    return None if isinstance(value, torch.Generator) else value


@functools.lru_cache(maxsize=4096)
def _on_meta(op: Any, args: Any, named: Any) -> Mapping[torch.device, int]:
    kwargs, devices = dict(named), [torch.device("cpu")]

    def made(key: Any) -> Any:
        if isinstance(key, _Like):
            devices.extend([key.device] if key.device.type != "cpu" else [])
            return torch.empty(key.shape, dtype=key.dtype, device="meta")
        return list(map(made, key)) if isinstance(key, tuple) else key

    given = {name: made(value) for name, value in kwargs.items()}
    if any(
        each.name == "device" and each.kwarg_only for each in _torch.operators.schema(op).arguments
    ):
        given["device"] = "meta"
    try:
        results = plain_tensors(op(*made(args), **given))
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
        return {}  # It needs values, or is misused, which the real call is about to say.
    device = torch.empty(0, device=kwargs.get("device") or devices[-1]).device
    nbytes = sum(allocated(each.untyped_storage().nbytes(), device) for each in results)
    return {} if device.type == "meta" else {device: nbytes}
