"""TRL's own head, which stays eager code and keeps its metrics. Only its tiles get narrower."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import torch

from ..config import constants_for
from ..errors import FxPassesError


def runs_own_head(kwargs: Mapping[str, Any]) -> bool:
    """Such a call of a model runs its `base_model`, and then that head."""
    return bool(kwargs.get("fused_lm_head"))


def is_trls(function: Callable[..., Any]) -> bool:
    return str(getattr(function, "__module__", "")).startswith("trl.")


def settle_adapters(model: Any) -> None:
    """Switching to a reference adapter and back remakes lists in PEFT's layers, once for all.

    Dynamo guards on those, so a first step that came before would be compiled twice.
    """
    if "ref" in getattr(model, "peft_config", ()) and isinstance(model.active_adapter, str):
        trained = [(weight, weight.requires_grad) for weight in model.parameters()]
        model.set_adapter(model.active_adapter)
        for weight, flag in trained:
            weight.requires_grad_(flag)


def narrowing_tiles() -> contextlib.AbstractContextManager[Any]:
    head = getattr(sys.modules.get("trl.kernels"), "ChunkedLogProbFunction", None)
    if head is None:
        return contextlib.nullcontext()
    return mock.patch.object(head, "apply", _with_narrow_tiles(head))


@functools.cache
def _with_narrow_tiles(head: Any) -> Callable[..., Any]:
    """TRL's buffer has 32,768 columns whatever the model. A small model's would be its peak."""
    names, apply = list(inspect.signature(head.forward).parameters)[1:], head.apply

    @torch.compiler.disable
    def narrowed(*args: Any) -> Any:
        given = dict(zip(names, args, strict=False))
        if not given.keys() >= {"weight", "chunk_size"}:
            raise FxPassesError(
                f"prepare does not support trl {sys.modules['trl'].__version__}, whose "
                "ChunkedLogProbFunction takes no weight or no chunk_size; it is tested with 1.20"
            )
        classes, width = given["weight"].shape
        fewest = constants_for(given["weight"].device).fewest_tile_classes
        given["chunk_size"] = min(given["chunk_size"], classes, max(fewest, width))
        return apply(*given.values())

    return narrowed
