"""`prepare` for a `LightningModule`."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .loss import CompiledLoss
from .modules import compile_in_training, networks_in
from .settings import Settings
from .trainer import check_release

OLDEST_RELEASE = "2.0"


def prepare_lightning_module(module: Any, settings: Settings) -> None:
    base = next(kind for kind in type(module).__mro__ if kind.__name__ == "LightningModule")
    check_release(base.__module__.partition(".")[0], OLDEST_RELEASE)
    if getattr(module.training_step, "settings", None) != settings:
        module.training_step = _TrainingStep(module, settings)


class _TrainingStep:
    """It stands in for the module's `training_step`, in a copy or a pickle of the module too."""

    def __init__(self, module: Any, settings: Settings) -> None:
        self._module, self.settings = module, settings

    def __reduce__(self) -> tuple[Any, ...]:
        return _TrainingStep, (self._module, self.settings)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Lightning reads its signature, and checks that it is overridden."""
        return type(self._module).training_step.__get__(self._module)

    @functools.cached_property
    def _loss(self) -> CompiledLoss:
        return CompiledLoss(self.__wrapped__, self.settings)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        # Only now, since `configure_model` may make them after `prepare`.
        for network in networks_in(module):
            compile_in_training(network, self.settings)
        call = compile_in_training(module, self.settings)
        call.find_sharded_blocks()
        optimizers = module.trainer.optimizers if _has_trainer(module) else []
        with self.settings.step(call.models, (args, kwargs), optimizers):
            # With manual optimization the step runs backward and toggles weights by itself.
            step = self._loss if module.automatic_optimization else self.__wrapped__
            return step(*args, **kwargs)


def _has_trainer(module: Any) -> bool:
    try:
        return module.trainer is not None
    except RuntimeError:
        return False
