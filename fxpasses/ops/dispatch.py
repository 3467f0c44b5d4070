"""Watching operators as they run, and telling which tensors they write to."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import torch

from .. import _torch
from ..graph.nodes import bind
from .registry import UNDECLARED_ALIASES, name_of_op

RUNNING_STATISTICS = ("running_mean", "running_var")


class EagerMode(_torch.TorchDispatchMode):
    """A dispatch mode that `torch.compile` neither stops for nor recompiles under."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(_torch.is_wrapper_subclass, types)) and isinstance(op, _torch.OpOverload):
            # Let a wrapper such as DTensor unwrap itself. Its inner calls come back here.
            return NotImplemented
        return self.call(op, args, kwargs or {})

    def call(self, op: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


@functools.cache
def _written_names(op: Any) -> tuple[str, ...]:
    if not isinstance(op, _torch.OpOverload) or torch.Tag.inplace_view in op.tags:
        return ()
    # Batch norm updates its statistics although its schema does not say so.
    undeclared = () if "backward" in op.name() or "no_" in op.name() else RUNNING_STATISTICS
    parameters = _torch.operators.schema(op).arguments
    return tuple(each.name for each in parameters if each.name in undeclared or each.is_write)


def written_tensors(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The dense tensors whose values the call may change."""
    names = _written_names(op)
    if not names:
        return []
    given = bind(op, args, kwargs)
    if given.get("training") is False:
        names = tuple(name for name in names if name not in RUNNING_STATISTICS)
    return plain_tensors([given[name] for name in names])


def is_plain(value: object) -> TypeGuard[torch.Tensor]:
    """Whether `value` is a dense tensor that owns real memory, rather than a traced stand-in."""
    return (
        isinstance(value, torch.Tensor)
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and value.layout == torch.strided
        and not value.is_nested
    )


def plain_tensors(tree: object) -> list[torch.Tensor]:
    """Among an operator's arguments or results. A pytree would slow eager code down."""
    if isinstance(tree, tuple | list | dict):
        parts = tree.values() if isinstance(tree, dict) else tree
        return [tensor for part in parts for tensor in plain_tensors(part)]
    return [tree] if is_plain(tree) else []


def new_tensors(result: object, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The plain tensors of an operator's result that share no storage with its operands."""
    given = {id(operand.untyped_storage()) for operand in operands}
    return [each for each in plain_tensors(result) if id(each.untyped_storage()) not in given]


@functools.cache
def allocates(op: Any) -> bool:
    """Whether none of its results is an operand, or a view of one."""
    if not isinstance(op, _torch.OpOverload) or name_of_op(op) in UNDECLARED_ALIASES.names:
        return False
    return all(result.alias_info is None for result in _torch.operators.schema(op).returns)
