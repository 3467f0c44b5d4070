"""Compiling the function that computes the loss, so that logits never leave the graph."""

import inspect
from collections.abc import Callable
from typing import Any

from .. import _torch, config
from .settings import Settings


class CompiledLoss:
    """Only its first graph is compiled, which as a rule holds the model and the loss.

    Logging, metrics and whatever else follows a graph break stay eager code. A model that is called
    from there is compiled by itself.
    """

    def __init__(self, function: Callable[..., Any], settings: Settings) -> None:
        self._function, self._code = function, None
        plain = getattr(function, "__func__", function)
        self._bound = (function.__self__,) if inspect.ismethod(function) else ()
        if inspect.isfunction(plain):
            self._compiled, self._code = settings.compiled(plain)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._code is None:
            return self._function(*args, **kwargs)
        may_compile = len(_torch.cache_entries(self._code)) < config.MOST_COMPILES_OF_A_LOSS
        _torch.dynamo.up_to_first_break(self._code, may_compile=may_compile)
        return self._compiled(*self._bound, *args, **kwargs)
