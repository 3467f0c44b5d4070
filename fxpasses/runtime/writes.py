"""Which tensors a running operator writes to."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import torch

from .. import _torch
from ..graph.nodes import bind

RUNNING_STATISTICS = ("running_mean", "running_var")


@functools.cache
def _written_names(op: Any) -> tuple[str, ...]:
    if not isinstance(op, _torch.OpOverload) or torch.Tag.inplace_view in op.tags:
        return ()
    # Batch norm updates its statistics although its schema does not say so.
    undeclared = () if "backward" in op.name() or "no_" in op.name() else RUNNING_STATISTICS
    return tuple(
        parameter.name
        for parameter in _torch.operators.schema(op).arguments
        if parameter.name in undeclared or (parameter.alias_info and parameter.alias_info.is_write)
    )


def written_tensors(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The dense tensors whose values the call may change."""
    names = _written_names(op)
    if not names:
        return []
    given = bind(op, args, kwargs)
    if given.get("training") is False:
        names = tuple(name for name in names if name not in RUNNING_STATISTICS)
    return [
        leaf
        for leaf in _torch.pytree.tree_leaves([given[name] for name in names])
        if is_plain(leaf)
    ]


def is_plain(value: object) -> TypeGuard[torch.Tensor]:
    """Whether `value` is a dense tensor that owns real memory, rather than a traced stand-in."""
    return (
        isinstance(value, torch.Tensor)
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and value.layout == torch.strided
        and not value.is_nested
    )
