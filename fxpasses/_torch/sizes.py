"""Symbolic sizes, read without adding a guard."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node


def example_size(size: Any) -> int:
    """The value of a size for the example input. It adds no guard."""
    if not isinstance(size, torch.SymInt):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    # A data-dependent size has no example. Any large value is typical of it.
    env, expression = size.node.shape_env, size.node.expr
    known = env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val
    return int(expression.xreplace({s: known.get(s, 1021) for s in expression.free_symbols}))


def symbolic_size(size: Any, symbols: list[Node], arithmetic: Callable[..., Any]) -> Any:
    """`size` in terms of the nodes in `symbols`, or None if it is data-dependent or unusual."""
    if not isinstance(size, torch.SymInt):
        return size
    known = {node.meta["val"].node.expr: node for node in symbols}
    operators = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}

    def build(expression: Any) -> Any:
        if expression.is_Integer:
            return int(expression)
        if expression in known:
            return known[expression]
        op, terms = operators.get(type(expression).__name__), expression.args
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            op, terms = operator.mul, [expression.base] * int(expression.exp)
        operands = [build(term) for term in terms]
        if op is None or None in operands:
            return None
        return functools.reduce(functools.partial(arithmetic, op), operands)

    return None if size.node.hint is None else build(size.node.expr)
