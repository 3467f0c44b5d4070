"""Compiling the calls of a module that take gradients, and leaving all its other calls alone."""

from typing import Any

import torch
from torch import nn

from .. import _torch, config
from ..runtime.budget.manager import manager_for
from .pretrained import has_cache, pretrained_models, stop_checkpointing
from .settings import Settings, in_step
from .trl import runs_own_head


def compile_in_training(module: nn.Module, settings: Settings) -> "TrainingCall":
    """It changes nothing the second time. A `torch.compile` that was there gives way."""
    module = _torch.state.without_compile_wrapper(module)
    call = _torch.state.compiled_call_of(module)
    if not (isinstance(call, TrainingCall) and call.settings == settings):
        _torch.state.set_compiled_call(module, call := TrainingCall(module, settings))
        for model in call.models:
            stop_checkpointing(model)
    return call


class TrainingCall:
    """What calling the module runs."""

    def __init__(self, module: nn.Module, settings: Settings) -> None:
        self.settings, self.models = settings, pretrained_models(module)
        self._eager = eager = _torch.state.call_of(module)

        def forward(*args: Any, **kwargs: Any) -> Any:
            return eager(*args, **kwargs)

        self._compiled, _ = settings.compiled(forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled() or has_cache(kwargs):
            return self._eager(*args, **kwargs)
        is_outermost = not in_step.get()
        with self.settings.step(self.models, (args, kwargs)):
            if runs_own_head(kwargs):
                for model in self.models:
                    if model.base_model is not model:
                        compile_in_training(model.base_model, self.settings)
                return self._eager(*args, **kwargs)
            outputs = self._compiled(*args, **kwargs)
        if is_outermost:
            self._leave_room_for_loss(outputs)
        return outputs

    def _leave_room_for_loss(self, outputs: object) -> None:
        """The caller will compute it, out of sight."""
        leaves = _torch.pytree.tree_leaves(outputs)
        trained = [each for each in leaves if isinstance(each, torch.Tensor) and each.requires_grad]
        if trained and all(each.ndim for each in trained) and self.settings.budget is not None:
            largest = max(trained, key=torch.numel)
            nbytes = config.TENSORS_OF_A_LOSS * largest.numel() * torch.float32.itemsize
            manager_for(self.settings.budget, largest.device).leave_room(nbytes)
