"""The model and its loss as a function of their tensors, without wrappers that compute nothing."""

import contextlib
import sys
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..errors import FxPassesError, UnsafeRewriteError
from ..runtime.rollback import attributes_restored
from .backward import check_hooks, gradients_of
from .batch import Form, Tensors

LossFunction = Callable[[Any, Any], Tensor]


BYPASSED_HOOKS = ("torch.distributed.fsdp", "opacus")


class Subject:
    """The model as it is now. A sharded parameter is gathered, which is a collective."""

    def __init__(
        self, model: nn.Module, loss_fn: LossFunction, among: Collection[Tensor] | None = None
    ) -> None:
        """Parameters that are not `among` those given count as frozen."""
        check_batch_is_first(model)
        self.model, self.loss_fn = model, loss_fn
        # A loss that is a module has weights to follow too.
        self.root = nn.ModuleDict({"model": model})
        if isinstance(loss_fn, nn.Module):
            self.root["loss_fn"] = loss_fn
        tensors: dict[str, Tensor] = dict(self.root.named_parameters())
        if any(map(nn.parameter.is_lazy, tensors.values())):
            raise FxPassesError("the model has lazy parameters; run it once first")
        trained = ((name, each) for name, each in model.named_parameters() if each.requires_grad)
        self.names = [name for name, each in trained if among is None or each in among]
        if not self.names:
            raise FxPassesError("the model has no parameter that requires a gradient")
        tensors = {f"model.{name}": tensors[f"model.{name}"] for name in self.names} | tensors
        tensors.update(self.root.named_buffers())
        self._paths = list(tensors)
        self._parameters = list(tensors.values())[: len(self.names)]
        for name, parameter in zip(self.names, self._parameters, strict=True):
            check_hooks(name, parameter)
        self.tensors = [_whole(tensor.detach()) for tensor in tensors.values()]
        # Tensors that it reads from attributes, containers or closures, as a dry run found them.
        self.outside: dict[Hashable, Tensor] = {}

    @property
    def trained(self) -> list[Tensor]:
        return self.tensors[: len(self.names)]

    @property
    def shared(self) -> list[Tensor]:
        """A graph's inputs that are the same for every sample."""
        return [*self.tensors, *(tensor.detach() for tensor in self.outside.values())]

    @contextlib.contextmanager
    def using(self, tensors: Tensors) -> Iterator[None]:
        """The model as plain modules that hold `tensors`. It is as it was afterwards."""
        with (
            attributes_restored(self.root),
            torch.compiler.set_stance("force_eager"),
            _torch.reparametrized(self.root, dict(zip(self._paths, tensors, strict=True)), True),
        ):
            bypass_wrappers(self.root)
            # A cast that autocast has cached would belong to another run.
            torch.clear_autocast_cache()
            try:
                yield
            finally:
                torch.clear_autocast_cache()

    def output(self, form: Form, samples: Tensors) -> tuple[Any, Any]:
        """The model's output and the target."""
        # The model may write to its input.
        args, kwargs, target = form.filled([sample.clone() for sample in samples])
        return self.model(*args, **kwargs), target

    def loss(self, form: Form, sample: Tensors) -> Tensor:
        loss = self.loss_fn(*self.output(form, sample))
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise FxPassesError(f"loss_fn must return one number as a tensor, but gave {found}")
        return loss.reshape(())

    def loss_and_gradients(
        self, form: Form, tensors: Tensors, sample: Tensors
    ) -> tuple[Tensor, ...]:
        """For a batch of one, by ordinary autograd."""
        count = len(self.names)
        trained = [tensor.detach().requires_grad_() for tensor in tensors[:count]]
        with torch.enable_grad(), self.using([*trained, *tensors[count:]]):
            loss = self.loss(form, sample)
            if not loss.requires_grad:
                raise FxPassesError("the loss does not depend on any trained parameter")
            with torch.autocast(loss.device.type, enabled=False):
                gradients = gradients_of(loss, trained, self._parameters, self.outside.values())
        return loss.detach(), *gradients


def _whole(tensor: Tensor) -> Tensor:
    gather = getattr(tensor, "full_tensor", None)
    return tensor if gather is None else gather()


def bypass_wrappers(root: nn.Module) -> None:
    """The caller restores the modules' attributes."""
    for module in root.modules():
        _torch.state.remove_hooks(module, BYPASSED_HOOKS)
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            vars(module)["forward"] = module.module
        elif _is_opacus_sampler(module):
            vars(module)["forward"] = module._module


def check_batch_is_first(model: nn.Module) -> None:
    """Opacus's flag is about each layer's input, and does not say where a batch's samples are."""
    for module in model.modules():
        # With `wrap_model=False` only the hooks lead to the flag.
        owners: list[Any] = [module, *_torch.state.forward_hook_owners(module)]
        if any(_is_opacus_sampler(owner) and not owner.batch_first for owner in owners):
            raise UnsafeRewriteError(
                "Opacus was given batch_first=False, but samples are split along the first "
                "dimension. Pass tensors with the batch first, transpose them in forward, and set "
                "batch_first=True."
            )


def _is_opacus_sampler(value: object) -> bool:
    base = sys.modules.get("opacus.grad_sample.gsm_base")  # Opacus is optional.
    if base is None:
        return False
    # Before Opacus 1.6 the wrapper is the only kind.
    kind = getattr(base, "AbstractGradSampleHooks", base.AbstractGradSampleModule)
    return isinstance(value, kind)
