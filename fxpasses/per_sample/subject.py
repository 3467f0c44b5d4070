"""The model and its loss, as a function of their tensors."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..errors import FxPassesError
from ..rollback import attributes_restored
from .batch import CONSTANTS, Form

LossFunction = Callable[[Any, Any], Tensor]

# Their hooks move or watch tensors for an ordinary backward, and compute nothing.
BYPASSED_HOOKS = ("torch.distributed.fsdp", "opacus")


class Subject:
    """The model as it is now. A sharded parameter is gathered, which is a collective."""

    def __init__(self, model: nn.Module, loss_fn: LossFunction) -> None:
        self.model, self.loss_fn = model, loss_fn
        # A loss that is a module has weights and settings to follow too.
        self.root = nn.ModuleDict({"model": model})
        if isinstance(loss_fn, nn.Module):
            self.root["loss_fn"] = loss_fn
        tensors: dict[str, Tensor] = dict(self.root.named_parameters())
        if any(map(nn.parameter.is_lazy, tensors.values())):
            raise FxPassesError("the model has lazy parameters; run it once first")
        self.names = [name for name, p in model.named_parameters() if p.requires_grad]
        if not self.names:
            raise FxPassesError("the model has no parameter that requires a gradient")
        tensors = {f"model.{name}": tensors[f"model.{name}"] for name in self.names} | tensors
        tensors.update(self.root.named_buffers())
        self._settings: list[object] = []
        for path, module in self.root.named_modules():
            for name, value in vars(module).items():
                if isinstance(value, Tensor):
                    tensors[f"{path}.{name}"] = value
                elif isinstance(value, CONSTANTS) and not name.startswith("_"):
                    self._settings.append(value)
            self._settings.append((type(module), _torch.forward_hook_ids(module)))
        self._paths = list(tensors)
        self._parameters = list(tensors.values())[: len(self.names)]
        self.tensors = [_whole(tensor.detach()) for tensor in tensors.values()]

    @property
    def trained(self) -> list[Tensor]:
        return self.tensors[: len(self.names)]

    @functools.cached_property
    def signature(self) -> Hashable:
        """All that a trace depends on, but for the tensors' values."""
        layouts = tuple((t.shape, t.stride(), t.dtype, t.device) for t in self.tensors)
        device = self.tensors[0].device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        return len(self.names), tuple(self._paths), layouts, repr(self._settings), autocast

    @contextlib.contextmanager
    def using(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """The model as plain modules that hold `tensors`. It is as it was afterwards."""
        with (
            attributes_restored(self.root),
            torch.compiler.set_stance("force_eager"),
            _torch.reparametrized(self.root, dict(zip(self._paths, tensors, strict=True)), True),
        ):
            for module in self.root.modules():
                _torch.remove_hooks(module, BYPASSED_HOOKS)
            yield

    def output(self, form: Form, samples: Sequence[Tensor]) -> tuple[Any, Any]:
        """The model's output and the target."""
        # The model may write to its input.
        args, kwargs, target = form.filled([sample.clone() for sample in samples])
        is_ddp = isinstance(self.model, nn.parallel.DistributedDataParallel)
        forward: Any = self.model.module if is_ddp else self.model
        return forward(*args, **kwargs), target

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
                # A list or a closure may hold a parameter itself, where `using` does not reach.
                found = torch.autograd.grad(loss, [*trained, *self._parameters], allow_unused=True)
        gradients = []
        for i, weight in enumerate(trained):
            parts = [part.to_dense() for part in found[i::count] if part is not None]
            gradients.append(sum(parts[1:], parts[0]) if parts else torch.zeros_like(weight))
        return loss.detach(), *gradients


def _whole(tensor: Tensor) -> Tensor:
    gather = getattr(tensor, "full_tensor", None)
    return tensor if gather is None else gather()
