"""The facts that users register for their own operators."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..errors import FxPassesError
from ..graph.values import example_sizes
from .formulas import Arguments
from .marks import assert_same, overload_of
from .registry import CHEAP, MULTIPLICATIONS, PURE, SCRATCH, Group, name_of_op

Formula = Callable[[Arguments], int]

# By `recompute`: the groups that the operator joins.
GROUPS = {"never": (), "under_budget": (PURE,), "always": (PURE, CHEAP)}
TABLES = MULTIPLICATIONS, SCRATCH


@dataclass(frozen=True, eq=False)
class Registration:
    op: Any
    recompute: str
    multiplications: Formula | None
    scratch_bytes: Formula | None
    # What the registry knew of it before: its groups, and its formulas by their tables.
    _groups: Sequence[Group] = field(repr=False)
    _formulas: Sequence[Formula | None] = field(repr=False)

    def remove(self) -> None:
        """Withdraw the facts from graphs compiled from now on."""
        if registered.get(name := name_of_op(self.op)) is self:
            del registered[name]
            _set_facts(name, self._groups, self._formulas)

    def verify(self, /, *args: Any, **kwargs: Any) -> None:
        """Call the operator twice. Raises `UnsafeRewriteError` if the results differ."""
        with torch.no_grad(), torch.random.fork_rng():
            first = _torch.pytree.tree_map_only(Tensor, torch.clone, self.op(*args, **kwargs))
            assert_same(self.op(*args, **kwargs), first, f"{self.op} gives other results each time")


registered: dict[str, Registration] = {}


def register_operator(
    op: Any,
    *,
    recompute: str = "never",
    multiplications: Formula | None = None,
    scratch_bytes: Formula | None = None,
) -> Registration:
    """Tell the planner whether backward may run a custom operator again, and what it costs.

    A formula gets the call's arguments by name, and its "result", as tensors without data.
    """
    name = name_of_op(op := overload_of(op))
    if "." not in name:
        raise FxPassesError(f"{op} is PyTorch's own; register a custom operator")
    if recompute not in list(GROUPS):
        raise FxPassesError(f"recompute cannot be {recompute!r}; use {', '.join(GROUPS)}")
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    if GROUPS[recompute] and (is_random or _torch.operators.schema(op).is_mutable):
        raise FxPassesError(f"{op} draws random numbers or writes, so it must run only once")
    given = multiplications, scratch_bytes
    if not all(formula is None or callable(formula) for formula in given):
        raise FxPassesError("multiplications and scratch_bytes are functions of a call's arguments")
    if name in registered:
        registered[name].remove()
    known = [group for group in (PURE, CHEAP) if name in group.names], [n.get(name) for n in TABLES]
    registered[name] = Registration(op, recompute, *given, *known)
    formulas = [formula and functools.partial(_evaluated, name, formula) for formula in given]
    _set_facts(name, GROUPS[recompute], formulas)
    return registered[name]


def _set_facts(name: str, groups: Sequence[Group], formulas: Sequence[Any]) -> None:
    for group in (PURE, CHEAP):
        (group.names.add if group in groups else group.names.discard)(name)
    for table, formula in zip(TABLES, formulas, strict=True):
        table.pop(name, None)
        table.update({name: formula} if formula else {})


def _evaluated(name: str, formula: Formula, call: Arguments) -> int:
    """On plain sizes, so that it can add no guard."""

    def example(value: Any) -> Any:
        if isinstance(value, Tensor):
            return torch.empty(example_sizes(value.shape), dtype=value.dtype, device="meta")
        return _torch.sizes.example_size(value)

    count = formula(_torch.pytree.tree_map(example, dict(call)))
    if not (isinstance(count, int | float) and 0 <= count < math.inf):
        raise FxPassesError(f"a formula for {name} gave {count!r}, which is no count")
    return int(count)
