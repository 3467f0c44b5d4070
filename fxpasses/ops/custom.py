"""The facts that users register for their own operators."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..errors import FxPassesError
from ..graph.values import example_sizes
from .formulas import Arguments
from .marks import assert_same, overload_of
from .registry import CHEAP, MULTIPLICATIONS, PURE, SCRATCH, name_of_op

Formula = Callable[[Arguments], int]

# By `recompute`: the groups that the operator joins.
GROUPS = {"never": (), "under_budget": (PURE,), "always": (PURE, CHEAP)}


@dataclass(frozen=True, eq=False)
class Registration:
    op: Any
    recompute: str
    multiplications: Formula | None
    scratch_bytes: Formula | None

    def remove(self) -> None:
        """Withdraw the facts from graphs compiled from now on."""
        if registered.get(name := name_of_op(self.op)) is self:
            for table in (registered, MULTIPLICATIONS, SCRATCH):
                table.pop(name, None)
            for group in GROUPS[self.recompute]:
                group.names.remove(name)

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
    facts = Registration(overload_of(op), recompute, multiplications, scratch_bytes)
    name = name_of_op(facts.op)
    if "." not in name:
        raise FxPassesError(f"{facts.op} is PyTorch's own; register a custom operator")
    if recompute not in list(GROUPS):
        raise FxPassesError(f"recompute cannot be {recompute!r}; use {', '.join(GROUPS)}")
    is_random = torch.Tag.nondeterministic_seeded in facts.op.tags
    if GROUPS[recompute] and (is_random or _torch.operators.schema(facts.op).is_mutable):
        raise FxPassesError(f"{facts.op} draws random numbers or writes, so it must run only once")
    rules = [(MULTIPLICATIONS, multiplications), (SCRATCH, scratch_bytes)]
    if not all(formula is None or callable(formula) for _, formula in rules):
        raise FxPassesError("multiplications and scratch_bytes are functions of a call's arguments")
    registered.get(name, facts).remove()
    registered[name] = facts
    for group in GROUPS[recompute]:
        group.names.add(name)
    for table, formula in rules:
        table.update({name: functools.partial(_evaluated, name, formula)} if formula else {})
    return facts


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
