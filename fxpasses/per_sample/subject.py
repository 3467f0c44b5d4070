"""The model and its loss, as a function of their tensors."""

import contextlib
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..errors import FxPassesError
from ..runtime.rollback import attributes_restored
from .backward import check_hooks, gradients_of
from .batch import Form
from .wrappers import bypass_wrappers, check_batch_is_first

LossFunction = Callable[[Any, Any], Tensor]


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
        self.names = [
            name
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and (among is None or parameter in among)
        ]
        if not self.names:
            raise FxPassesError("the model has no parameter that requires a gradient")
        tensors = {f"model.{name}": tensors[f"model.{name}"] for name in self.names} | tensors
        tensors.update(self.root.named_buffers())
        self._paths = list(tensors)
        self._parameters = list(tensors.values())[: len(self.names)]
        for name, parameter in zip(self.names, self._parameters, strict=True):
            check_hooks(name, parameter)
        self.tensors = [_whole(tensor.detach()) for tensor in tensors.values()]
        # Tensors that it reads from attributes, containers or closures, as a rehearsal found them.
        self.outside: dict[Hashable, Tensor] = {}

    @property
    def trained(self) -> list[Tensor]:
        return self.tensors[: len(self.names)]

    @property
    def shared(self) -> list[Tensor]:
        """A graph's inputs that are the same for every sample."""
        return [*self.tensors, *(tensor.detach() for tensor in self.outside.values())]

    @contextlib.contextmanager
    def using(self, tensors: Sequence[Tensor]) -> Iterator[None]:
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

    def output(self, form: Form, samples: Sequence[Tensor]) -> tuple[Any, Any]:
        """The model's output and the target."""
        # The model may write to its input.
        args, kwargs, target = form.filled([sample.clone() for sample in samples])
        return self.model(*args, **kwargs), target

    def loss(self, form: Form, sample: Sequence[Tensor]) -> Tensor:
        loss = self.loss_fn(*self.output(form, sample))
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise FxPassesError(f"loss_fn must return one number as a tensor, but gave {found}")
        return loss.reshape(())

    def loss_and_gradients(
        self, form: Form, tensors: Sequence[Tensor], sample: Sequence[Tensor]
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
