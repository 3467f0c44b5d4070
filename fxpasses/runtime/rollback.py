"""Running a model and then undoing what the run changed."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .. import _torch
from ..errors import FxPassesError
from ..graph.nodes import aten
from ..graph.storage import storage_of
from ..ops.dispatch import EagerMode, allocates, plain_tensors, written_tensors


class WriteWatcher(EagerMode):
    """Calls `on_write` with each tensor that existed beforehand, just before it is written to."""

    def __init__(self, on_write: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self._made_here: set[Any] = set()
        self._on_write = on_write

    def call(self, op: Any, args: Any, kwargs: Any) -> Any:
        for tensor in written_tensors(op, args, kwargs):
            if storage_of(tensor) not in self._made_here:
                self._on_write(tensor)
        result = op(*args, **kwargs)
        if allocates(op) or op is aten.lift_fresh.default:  # What `torch.tensor` has just made.
            self._made_here.update(map(storage_of, plain_tensors(result)))
        return result


@contextlib.contextmanager
def rolled_back(model: Any, *inputs: Any) -> Iterator[Callable[[Iterable[Any]], None]]:
    """On exit restore tensors' values, gradients, modules' attributes and the random state.

    Yields a function that takes further tensors, whose count of writes is then restored too.
    """
    owner = getattr(model, "__self__", model)
    tensors = [leaf for leaf in _torch.pytree.tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
    tensors += [*owner.parameters(), *owner.buffers()] if isinstance(owner, torch.nn.Module) else []
    if any(torch.nn.parameter.is_lazy(tensor) for tensor in tensors):
        raise FxPassesError("the model has lazy parameters; run it once before explain")
    gradients = [(tensor, tensor.grad) for tensor in tensors if tensor.is_leaf]
    versions: dict[torch.Tensor, int] = {}

    def watch(values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, torch.Tensor) and value.is_leaf and not value.is_inference():
                versions.setdefault(value, _torch.state.version_of(value))

    versions.update({t: _torch.state.version_of(t) for t in tensors if not t.is_inference()})
    python_state, originals = random.getstate(), []

    def record(tensor: torch.Tensor) -> None:
        originals.append((tensor, tensor.clone(), _torch.state.version_of(tensor)))

    try:
        with attributes_restored(owner), torch.random.fork_rng(), WriteWatcher(record):
            yield watch
    finally:
        random.setstate(python_state)
        for tensor, original, version in reversed(originals):
            with torch.inference_mode(tensor.is_inference()):
                tensor.detach().copy_(original)
            if not tensor.is_inference():  # A backward that is still to run checks the count.
                _torch.set_versions((tensor,), (version,))
        _torch.set_versions(tuple(versions), tuple(versions.values()))
        for tensor, gradient in gradients:
            tensor.grad = gradient


@contextlib.contextmanager
def attributes_restored(model: object) -> Iterator[None]:
    modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    # Parameters, buffers, submodules and hooks live in dicts among a module's attributes.
    containers: list[Any] = [vars(module) for module in modules]
    containers += [v for c in containers for v in c.values() if isinstance(v, dict | list | set)]
    contents = [container.copy() for container in containers]
    try:
        yield
    finally:
        for container, content in zip(containers, contents, strict=True):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
