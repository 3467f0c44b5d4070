"""`prepare`, and what it does for each library's trainer. None is imported until it is met."""

import sys
from typing import TypeVar

import torch

from ..errors import FxPassesError
from ..planning.budget import parse_budgets
from .lightning import prepare_lightning_module
from .modules import compile_in_training
from .settings import Settings
from .trainer import prepare_trainer

T = TypeVar("T")


def prepare(
    target: T,
    memory_budget: float | str | None = "auto",
    *,
    host_budget: float | str | None = None,
    compiler: str = "inductor",
) -> T:
    """Have the training steps of `target` run within `memory_budget`, and return `target`.

    It is a trainer of transformers or TRL, a Lightning module, or any `nn.Module`. The budget takes
    the place of the library's checkpointing. Calls without gradients stay as they were. With a
    `host_budget`, a step on a GPU may also offload activations to that much pinned memory.
    """
    settings = Settings(compiler, parse_budgets(memory_budget, host_budget))
    if _is_instance(target, "transformers.trainer", "Trainer"):
        prepare_trainer(target, settings)
    elif _is_instance(target, "lightning.pytorch pytorch_lightning", "LightningModule"):
        prepare_lightning_module(target, settings)
    elif isinstance(target, torch.nn.Module):
        compile_in_training(target, settings)
    elif _is_instance(target, "lightning.pytorch pytorch_lightning", "Trainer"):
        raise FxPassesError(
            "give prepare the LightningModule: trainer.fit(fxpasses.prepare(module))"
        )
    else:
        name = f"the class {target.__name__}" if isinstance(target, type) else type(target).__name__
        raise FxPassesError(
            f"prepare takes a Trainer of transformers or TRL, a LightningModule or an "
            f"nn.Module, not {name}"
        )
    return target


def _is_instance(target: object, modules: str, name: str) -> bool:
    loaded = (sys.modules[each] for each in modules.split() if each in sys.modules)
    return any(isinstance(target, getattr(module, name)) for module in loaded)
