"""Putting code of our own into AOTAutograd's cache, with the sizes and tensors that describe it."""

import copy
import functools
import io
import operator
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .inductor import boxed_type
from .sizes import example_values
from .symbols import load


def storable(run: Callable[[list[Any]], Any], dump: Callable[[], bytes], restore: Any) -> Any:
    """Compiled code of which the cache keeps `dump()`. On a hit, `restore` makes `run` from that.

    `restore` is a function of a module, and also gets one that revives Inductor's code.
    """
    return _code_type()(run, dump, restore)


def _revived(content: bytes, restore: Any) -> Any:
    return storable(lambda _: None, lambda: content, restore)


@functools.cache
def _code_type() -> type:
    class Storable(boxed_type()):  # type: ignore[misc]
        def __init__(self, run: Any, dump: Callable[[], bytes], restore: Any) -> None:
            super().__init__(run)
            self.dump, self.restore = dump, restore

        def __copy__(self) -> "Storable":
            return Storable(self.function, self.dump, self.restore)

        def __reduce__(self) -> tuple[Any, ...]:
            return _revived, (self.dump(), self.restore)

        def prepare_for_serialization(self) -> None:
            pass

        def post_compile(self, inputs: Sequence[Any], constants: Any, flags: Any) -> None:
            def revive(code: Any, is_backward: bool) -> Any:
                bundle = load("BundledCode")(code)
                return bundle.post_compile(
                    bundle.load(inputs), flags | {"is_backward": is_backward}
                )

            self.function = self.restore(self.dump(), revive)

    return Storable


def without_callable(code: Any) -> Any:
    """Inductor's code in the form in which it can be pickled."""
    if not getattr(code, "_fx_graph_cache_key", None):
        raise load("BypassCache")("Inductor does not cache a variant")
    (stored := copy.copy(code)).prepare_for_serialization()
    return stored


def dumps(value: Any, reduce: Callable[[Any], Any]) -> bytes:
    """`reduce` is asked first, as a pickler's `reducer_override` is."""
    tensors: dict[Any, Any] = {}

    class Pickler(pickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, torch.SymInt):
                return _size, (item.node.expr,)
            if isinstance(item, load("OpOverload")):
                return _operator, (str(item),)
            if not isinstance(item, load("FakeTensor")):
                return reduce(item)
            # Making one is slow, so equal ones are made once.
            facts = tuple(item.shape), item.stride(), item.dtype, item.device
            first = tensors.setdefault(repr(facts), item)
            return (_tensor, facts) if first is item else (operator.getitem, ([first], 0))

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _size(expression: Any) -> Any:
    env = load("TracingContext").get().fake_mode.shape_env
    return env.create_symintnode(expression, hint=int(expression.xreplace(example_values(env))))


def _operator(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


def _tensor(shape: Any, stride: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    mode = load("TracingContext").get().fake_mode
    with mode, mode.shape_env.suppress_guards():
        return torch.empty_strided(shape, stride, dtype=dtype, device=device)
