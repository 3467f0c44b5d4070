"""The settings of transformers' models that would work against a budget."""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

from torch import nn

from .. import _torch

# Transformers 5.23 renamed it.
CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")


def pretrained_models(module: nn.Module) -> list[Any]:
    """All that are inside, whether PEFT or the user's own module wraps them."""
    library = sys.modules.get("transformers.modeling_utils")
    return [m for m in module.modules() if library and isinstance(m, library.PreTrainedModel)]


def checkpointing_name(model: Any) -> str:
    """The one that this model's `is_...`, `..._enable` and `..._disable` go by."""
    return next(name for name in CHECKPOINTING if hasattr(model, f"is_{name}"))


def stop_checkpointing(models: Sequence[Any], *, was_asked_for: bool = False) -> None:
    for model in models:
        name = checkpointing_name(model)
        if is_on := getattr(model, f"is_{name}"):
            getattr(model, f"{name}_disable")()
        # For its sake, hooks make the embeddings require gradients, and those break the graph.
        # `disable_input_require_grads` knows only the last, and PEFT adds them a second time.
        for module in model.modules() if is_on or was_asked_for else ():
            _torch.state.remove_hooks(module, ("transformers.modeling_utils",))


def has_cache(kwargs: Mapping[str, Any]) -> bool:
    """Whether the call goes on from earlier tokens, as in generation."""
    return any(kwargs.get(name) is not None for name in ("past_key_values", "cache"))


@contextlib.contextmanager
def training_without_cache(models: Sequence[Any]) -> Iterator[None]:
    """Only for a step, since the config is saved with the model, and generation reads it."""
    with contextlib.ExitStack() as stack:
        for model in (model for model in models if model.training):
            if getattr(model.config, "use_cache", False):
                stack.enter_context(mock.patch.object(model.config, "use_cache", False))
            # Without a type, looking the loss up logs a warning, and that breaks the graph.
            if getattr(model, "loss_type", "") is None:
                stack.enter_context(mock.patch.object(model, "loss_type", "ForCausalLM"))
        yield
