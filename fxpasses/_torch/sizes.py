"""Symbolic sizes, read without adding a guard."""

import contextlib
import contextvars
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.fx import Node

from ..scoped import setting

# By expression: the values of some symbols, and of what has been worked out from them.
_assumed: contextvars.ContextVar[dict[Any, int]] = contextvars.ContextVar("fxpasses_sizes")
_grows = contextvars.ContextVar("fxpasses_grows", default=False)


def assuming(values: Mapping[Any, int]) -> contextlib.AbstractContextManager[None]:
    """Have `example_size` take these values of symbols, in place of the example's."""
    return setting(_assumed, dict(values))


def example_size(size: Any) -> int:
    """The value of a size for the example input. It adds no guard."""
    if not isinstance(size, torch.SymInt):
        return size
    if assumed := _assumed.get(None):
        term = size.node.expr
        if term not in assumed and term.free_symbols <= assumed.keys():
            assumed[term] = int(term.xreplace({s: assumed[s] for s in term.free_symbols}))
        if term in assumed:
            return assumed[term]
    if size.node.hint is not None:
        return int(size.node.hint)
    # A size that depends on data has no example. It counts at its bound, or any large value.
    env, expression = size.node.shape_env, size.node.expr
    known = example_values(env)
    values = {s: known.get(s) or _bound(env, s) or 1021 for s in expression.free_symbols}
    values |= {symbol: n for symbol, n in (assumed or {}).items() if symbol in values}
    return int(expression.xreplace(values))


def example_values(env: Any) -> Mapping[Any, Any]:
    """Of the symbols of a `ShapeEnv` that have one."""
    return env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val


def symbols_from_data(size: Any) -> dict[Any, int | None]:
    """The symbols of a size that depend on data, each with the most that it can be."""
    if not depends_on_data(size):
        return {}
    env = size.node.shape_env
    return {s: _bound(env, s) for s in size.node.expr.free_symbols if env.is_unbacked_symint(s)}


def _bound(env: Any, symbol: Any) -> int | None:
    upper = getattr(env.var_to_range.get(symbol), "upper", math.inf)
    return int(upper) if upper < 2**40 else None  # Torch's own stand-in for no bound is larger.


def depends_on_data(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and size.node.hint is None


def expression(size: Any) -> Any:
    """A form of the size that can be hashed and compared, and adds no guard."""
    term = size.node.expr if isinstance(size, torch.SymInt) else size
    return int(term) if getattr(term, "is_Integer", False) else term


def size_from(term: Any, like: torch.Tensor) -> Any:
    """The size that an `expression` stands for, among those of the example value `like`."""
    if isinstance(term := expression(term), int):
        return term
    return like.fake_mode.shape_env.create_symintnode(term, hint=None)  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=4096)
def quotient(dividend: Any, divisor: Any) -> Any:
    """Of two `expression`s. None unless it is a whole number for all values of their symbols."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor if divisor and not dividend % divisor else None
    above, below = (dividend / divisor).factor().as_numer_denom()
    return expression(above) if below == 1 else None


def symbolic_size(size: Any, symbols: list[Node], arithmetic: Callable[..., Any]) -> Any:
    """A size or its `expression` in terms of the nodes in `symbols`. None if they do not tell."""
    if isinstance(size := expression(size), int):
        return size
    known = {expression(n.meta.get("val", n.meta.get("example_value"))): n for n in symbols}
    operators = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}

    def build(term: Any) -> Any:
        if term.is_Integer:
            return int(term)
        if term in known:
            return known[term]
        op, terms = operators.get(type(term).__name__), term.args
        if term.is_Pow and term.exp.is_Integer and term.exp > 0:
            op, terms = operator.mul, [term.base] * int(term.exp)
        operands = list(map(build, terms))
        if op is None or None in operands:
            return None
        return functools.reduce(functools.partial(arithmetic, op), operands)

    return build(size)


@contextlib.contextmanager
def growing_from(length: int, sizes: Iterable[Any]) -> Iterator[None]:
    """Have the largest symbols count as `length` or more, as far as their ranges allow.

    They are doubled, so that what divides them still does.
    """
    backed = (s.node for s in sizes if isinstance(s, torch.SymInt) and not depends_on_data(s))
    nodes = {node.expr: node for node in backed if node.expr.is_Symbol}
    values = {symbol: int(node.hint) for symbol, node in nodes.items()}
    largest = max(values.values(), default=length)
    growing = [symbol for symbol, value in values.items() if 2 * value > largest]
    while growing and max(map(values.__getitem__, growing)) < length:
        if any(2 * values[s] > (_bound(nodes[s].shape_env, s) or math.inf) for s in growing):
            break
        values |= {symbol: 2 * values[symbol] for symbol in growing}
    with assuming(values), setting(_grows, True):
        yield


def resumable() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """A way back to what is being assumed now."""
    values, grows = _assumed.get({}), _grows.get()

    @contextlib.contextmanager
    def resumed() -> Iterator[None]:
        with assuming(values), setting(_grows, grows):
            yield

    return resumed


def may_grow(size: Any) -> bool:
    """Whether the graph is being planned for much larger values of it than the example's."""
    return _grows.get() and isinstance(size, torch.SymInt) and not size.node.expr.is_number
