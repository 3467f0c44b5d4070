"""Compiling the function that computes the loss, so that logits never leave the graph."""

import inspect
from collections.abc import Callable
from typing import Any

from .. import _torch
from .settings import Settings, tensors_of


class CompiledLoss:
    """Only its first graph is compiled, which as a rule holds the model and the loss.

    Logging, metrics and whatever else follows a graph break stay eager code. A model that is called
    from there is compiled by itself. So it is if the function reads state that keeps changing,
    such as the length of a list: it is compiled again only once for a kind of batch.
    """

    def __init__(self, function: Callable[..., Any], settings: Settings) -> None:
        self._function, self._code = function, None
        self._kinds: list[object] = []  # Of the batch at each compile.
        plain = getattr(function, "__func__", function)
        self._bound = (function.__self__,) if inspect.ismethod(function) else ()
        if inspect.isfunction(plain):
            self._compiled, self._code = settings.compiled(plain)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._code is None:
            return self._function(*args, **kwargs)
        graphs = len(_torch.cache_entries(self._code))
        del self._kinds[graphs:]  # Dynamo may have been reset.
        may_compile = len(set(self._kinds)) == len(self._kinds)
        _torch.dynamo.up_to_first_break(self._code, may_compile=may_compile)
        # Dynamo always compiles again for a size of 1.
        kind = tuple(size == 1 for tensor in tensors_of((args, kwargs)) for size in tensor.shape)
        try:
            return self._compiled(*self._bound, *args, **kwargs)
        finally:
            self._kinds += [kind] * (len(_torch.cache_entries(self._code)) - graphs)
