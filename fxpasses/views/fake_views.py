"""Letting Dynamo trace past a forbidden view, so that the backend can mend it."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _torch
from ..graph.nodes import aten
from ..graph.strides import FALLIBLE_VIEWS, forbidden_view
from ..passes.contiguous_before_view import ContiguousBeforeView
from ..passes.infra import Pipeline

_lock = threading.Lock()
_open_blocks = 0


@contextlib.contextmanager
def lenient_fake_views() -> Iterator[None]:
    """Fake tensors have no hook above their cache, so this wraps their mode's `dispatch`."""
    global _open_blocks
    mode = _torch.FakeTensorMode
    with _lock:
        if not _open_blocks:
            mode.dispatch = _lenient(mode.dispatch)
        _open_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if not _open_blocks:
                mode.dispatch = mode.dispatch.__wrapped__


def _lenient(strict: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(strict)
    def dispatch(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_view = op in FALLIBLE_VIEWS
        # In torch 2.11 a fake `view_copy` fails like a view.
        may_fail = is_view or op is aten.view_copy.default
        may_fail = may_fail and isinstance(args[0], _torch.FakeTensor)
        backend = may_fail and forbidden_view(op, args) and _torch.dynamo.compiling_backend()
        if backend:
            if is_view and not _mends_views(backend):
                # Another backend could lose a write through the copy. Eager mode will not.
                _torch.dynamo.graph_break("This view needs a copy, which safe_views makes eagerly.")
            with mode:
                args = (args[0].clone(memory_format=torch.contiguous_format), *args[1:])
        return strict(mode, op, types, args, kwargs or {})

    return dispatch


def _mends_views(backend: object) -> bool:
    pipeline = getattr(backend, "_pipeline", None)
    passes = pipeline.passes if isinstance(pipeline, Pipeline) else ()
    return any(isinstance(item, ContiguousBeforeView) for item in passes)
