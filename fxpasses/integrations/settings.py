"""What `prepare` was asked for, and the scope in which a training step's forward runs."""

import contextlib
import contextvars
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .. import _torch
from ..backend import TrainingBackend
from ..backend.options import check_compiler
from ..planning.budget import Budgets
from ..runtime.budget.auto import upcoming_optimizers
from ..runtime.budget.eager_code import around_compiled_call
from ..runtime.offload.pool import check_can_offload
from ..scoped import setting
from .pretrained import training_without_cache
from .trl import narrowing_tiles

in_step = contextvars.ContextVar("fxpasses_in_step", default=False)


class Settings:
    def __init__(self, compiler: str, budgets: Budgets) -> None:
        check_compiler(compiler)
        if budgets.host is not None and not torch.cuda.is_available():
            check_can_offload(torch.device("cpu"))  # The model itself may yet be moved.
        self.compiler, self.budgets = compiler, budgets

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and vars(self) == vars(other)

    def compiled(self, function: Any) -> tuple[Callable[..., Any], types.CodeType]:
        """With a code object of its own, so that it shares Dynamo's cache with no other."""
        code = function.__code__.replace()
        own = types.FunctionType(
            code, function.__globals__, None, function.__defaults__, function.__closure__
        )
        own.__kwdefaults__ = function.__kwdefaults__
        return torch.compile(own, backend=_backend(self.compiler, self.budgets)), code

    @contextlib.contextmanager
    def step(
        self, models: Sequence[torch.nn.Module], batch: object, optimizers: Sequence[Any] = ()
    ) -> Iterator[None]:
        """All that allocates inside counts against the budget. `models` are transformers' own."""
        mark_sequences(batch)
        if in_step.get():
            yield
            return
        with (
            setting(in_step, True),
            setting(upcoming_optimizers, optimizers),
            training_without_cache(models),
            narrowing_tiles(),
            # Segments already hand their gradients to DDP block by block.
            _torch.dynamo_config.patch(optimize_ddp=False),
            around_compiled_call(self.budgets.memory),
        ):
            yield


@functools.cache
def _backend(compiler: str, budgets: Budgets) -> TrainingBackend:
    """Dynamo compiles a function again for each backend that it meets it under."""
    return TrainingBackend(compiler, budgets)


def mark_sequences(batch: object) -> None:
    """A batch of tokens or frames is compiled for any length at once. Images wait for a change."""
    tensors = [
        t for t in tensors_of(batch) if not (t.is_nested or isinstance(t, torch.nn.Parameter))
    ]
    if any(t.ndim == 3 or (t.ndim == 2 and not t.is_floating_point()) for t in tensors):
        for tensor in tensors:
            is_mask = tensor.ndim == 4 and tensor.size(1) == 1 and tensor.size(2) == tensor.size(3)
            _torch.maybe_mark_dynamic(tensor, [*range(4 if is_mask else min(2, tensor.ndim))])


def tensors_of(batch: object) -> Iterator[torch.Tensor]:
    """A tokenizer's batch is a mapping that pytree does not know."""
    for leaf in _torch.pytree.tree_leaves(batch):
        if isinstance(leaf, Mapping):
            yield from tensors_of(list(leaf.values()))
        elif isinstance(leaf, torch.Tensor):
            yield leaf
