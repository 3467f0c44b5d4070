"""`prepare` for transformers' `Trainer` and its subclasses, TRL's among them."""

import sys
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.torch_version import TorchVersion

from .. import _torch
from ..errors import FxPassesError
from .loss import CompiledLoss
from .modules import compile_in_training
from .pretrained import CHECKPOINTING, stop_checkpointing
from .settings import Settings
from .trl import is_trls, settle_adapters

OLDEST_RELEASES = {"transformers": "5.0", "trl": "1.0"}


def prepare_trainer(trainer: Any, settings: Settings) -> None:
    _check_supported(trainer)
    call = compile_in_training(trainer.model, settings)
    for name in (name for name in CHECKPOINTING if getattr(trainer.args, name, False)):
        setattr(trainer.args, name, False)
        stop_checkpointing(call.models, was_asked_for=True)
    if (reference := getattr(trainer, "ref_model", None)) is not None:
        compile_in_training(reference, settings)
    settle_adapters(trainer.model)
    # Dynamo would warn of the cached checks for installed packages that `compute_loss` reaches.
    warnings.filterwarnings("ignore", r"(?s)Dynamo detected a call to .*transformers")
    earlier = trainer.compute_loss
    if not (isinstance(earlier, _ComputeLoss) and earlier.settings == settings):
        own = earlier.__wrapped__ if isinstance(earlier, _ComputeLoss) else earlier
        trainer.compute_loss = _ComputeLoss(trainer, own, settings)


def _check_supported(trainer: Any) -> None:
    for library in {kind.__module__.partition(".")[0] for kind in type(trainer).__mro__}:
        if (oldest := OLDEST_RELEASES.get(library)) is not None:
            check_release(library, oldest)
    unsupported = {
        "DeepSpeed; use DDP or FSDP2": trainer.is_deepspeed_enabled,
        "nn.DataParallel, which Trainer uses for several GPUs in one process; launch with torchrun "
        "or accelerate, or set CUDA_VISIBLE_DEVICES to one GPU": trainer.args.n_gpu > 1,
        "torch_compile=True, since it compiles the model itself; leave that off": (
            trainer.args.torch_compile
        ),
    }
    for what, is_used in unsupported.items():
        if is_used:
            raise FxPassesError(f"prepare does not support {what}")


def check_release(library: str, oldest: str) -> None:
    version = sys.modules[library].__version__
    if TorchVersion(version) < oldest:
        raise FxPassesError(
            f"prepare does not support {library} {version}; it needs {oldest} or newer"
        )


class _ComputeLoss:
    """It stands in for the trainer's `compute_loss`."""

    def __init__(self, trainer: Any, own: Callable[..., Any], settings: Settings) -> None:
        self._trainer, self.__wrapped__, self.settings = trainer, own, settings
        # TRL's trainers leave no logits to spare, and gather metrics between their model's calls.
        self._loss = own if is_trls(own) else CompiledLoss(own, settings)

    def __call__(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(model, inputs, *args, **kwargs)
        # The trainer may have made a new model since, from `model_init`.
        call = compile_in_training(self._trainer.model, self.settings)
        call.find_sharded_blocks()
        optimizer = getattr(self._trainer.optimizer, "optimizer", self._trainer.optimizer)
        with self.settings.step(call.models, inputs, [optimizer] if optimizer else []):
            if isinstance(model, DistributedDataParallel) and isinstance(self._loss, CompiledLoss):
                return _inside(model, lambda: self._loss(model, inputs, *args, **kwargs))
            return self._loss(model, inputs, *args, **kwargs)


def _inside(ddp: DistributedDataParallel, compute_loss: Callable[[], Any]) -> Any:
    """Have DDP's forward run all of `compute_loss`, since no graph can pass through DDP's."""
    module = ddp.module
    call = _torch.state.compiled_call_of(module)

    def in_place_of_module(*_: Any) -> Any:
        _torch.state.set_compiled_call(module, call)
        with mock.patch.object(ddp, "forward", lambda *args, **kwargs: module(*args, **kwargs)):
            return compute_loss()

    _torch.state.set_compiled_call(module, in_place_of_module)
    try:
        return ddp(None)
    finally:
        _torch.state.set_compiled_call(module, call)
