"""Compiling the calls of a module that take gradients, and leaving all its other calls alone."""

import contextvars
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .. import _torch, config
from ..errors import FxPassesError
from ..runtime.budget.manager import manager_for
from ..scoped import setting
from .pretrained import has_cache, pretrained_models, stop_checkpointing
from .settings import Settings, in_step, mark_sequences
from .trl import runs_own_head

CONTAINERS = nn.ModuleList | nn.ModuleDict

# Whether a call with TRL's head is running.
_scoring = contextvars.ContextVar("fxpasses_scoring", default=False)


def compile_in_training(module: nn.Module, settings: Settings) -> "TrainingCall":
    """It changes nothing the second time. An earlier `module.compile()` gives way."""
    if _torch.state.is_compile_wrapper(module) or isinstance(module, nn.DataParallel):
        raise FxPassesError(
            "prepare does not support a model that torch.compile or nn.DataParallel has wrapped; "
            "give it the model itself, and use DDP for several GPUs"
        )
    call = _torch.state.compiled_call_of(module)
    if not (isinstance(call, TrainingCall) and call.settings == settings):
        _torch.state.set_compiled_call(module, call := TrainingCall(module, settings))
        stop_checkpointing(call.models)
    return call


def networks_in(module: nn.Module) -> Iterator[nn.Module]:
    """The children that it calls and that are worth compiling: those with layers of their own."""
    for child in module.children():
        if isinstance(child, CONTAINERS):
            yield from networks_in(child)
        elif [*child.children()] and next(child.parameters(), None) is not None:
            yield from () if _torch.state.is_compile_wrapper(child) else [child]


class TrainingCall:
    """What calling the module runs."""

    def __init__(self, module: nn.Module, settings: Settings) -> None:
        self.settings, self.models = settings, pretrained_models(module)
        self._unseen: nn.Module | None = module
        self._eager = eager = _torch.state.call_of(module)

        def forward(*args: Any, **kwargs: Any) -> Any:
            return eager(*args, **kwargs)

        self._compiled, _ = settings.compiled(forward)
        self._untraced = torch.compiler.disable(self._in_training)
        self.runs_sharded_blocks = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and not self.runs_sharded_blocks:
            return self._eager(*args, **kwargs)
        # A reference policy is compiled too, so that it rounds as the policy does.
        is_scored = _scoring.get() or (in_step.get() and runs_own_head(kwargs))
        if not (torch.is_grad_enabled() or is_scored) or has_cache(kwargs):
            return self._eager(*args, **kwargs)
        return self._untraced(args, kwargs)

    def _in_training(self, args: Any, kwargs: Any) -> Any:
        is_outermost = not in_step.get()
        self.find_sharded_blocks()
        with self.settings.step(self.models, (args, kwargs)):
            if runs_own_head(kwargs):
                outputs = self._with_backbone_compiled(args, kwargs)
            else:
                run = self._eager if self.runs_sharded_blocks else self._compiled
                outputs = run(*args, **kwargs)
        if self.runs_sharded_blocks:
            mark_sequences(outputs)  # The head that reads them is compiled.
        if is_outermost:
            self._leave_room_for_loss(outputs)
        return outputs

    def _with_backbone_compiled(self, args: Any, kwargs: Any) -> Any:
        for model in self.models:
            if model.base_model is not model:
                compile_in_training(model.base_model, self.settings)
        with setting(_scoring, True):
            return self._eager(*args, **kwargs)

    def find_sharded_blocks(self) -> None:
        """FSDP2's hooks break the graph at each, so they are compiled alone, from an eager parent.

        It waits for the first step, since trainers shard a model after `prepare`.
        """
        fsdp, module, self._unseen = sys.modules.get("torch.distributed.fsdp"), self._unseen, None
        if fsdp is None or module is None or self.runs_sharded_blocks:
            return
        for parent in (each for each in module.modules() if not isinstance(each, CONTAINERS)):
            blocks = [each for each in networks_in(parent) if isinstance(each, fsdp.FSDPModule)]
            if len(blocks) > 1:
                compile_in_training(parent, self.settings).runs_sharded_blocks = True
                # FSDP's own hook makes new tensors of the inputs.
                mark = torch.compiler.disable(lambda _, *inputs: mark_sequences(inputs))
                for block in blocks:
                    compile_in_training(block, self.settings)
                    block.register_forward_pre_hook(mark, with_kwargs=True)

    def _leave_room_for_loss(self, outputs: object) -> None:
        """The caller will compute it, out of sight."""
        leaves = _torch.pytree.tree_leaves(outputs)
        trained = [each for each in leaves if isinstance(each, torch.Tensor) and each.requires_grad]
        budget = self.settings.budgets.memory
        if trained and all(each.ndim for each in trained) and budget is not None:
            largest = max(trained, key=torch.numel)
            nbytes = config.TENSORS_OF_A_LOSS * largest.numel() * torch.float32.itemsize
            manager_for(budget, largest.device).leave_room(nbytes)
