"""An operator that makes a second derivative raise, where it would be silently left out.

AOTAutograd refuses one only through a saved tensor that requires a gradient, and a gradient that
forward has computed does not. A saved output does, so the graph returns a witness and saves it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch


def _witnessed(value: Tensor, witness: Tensor | None) -> tuple[Tensor, Tensor]:
    return value.clone(), value.new_zeros(())


def _setup(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, None]:
    return witnessed()(gradient, *ctx.saved_tensors)[0], None


@functools.cache
def witnessed() -> Any:
    """From a value to the same and its witness, which has to be an output of the graph."""
    definition = torch.library.custom_op("fxpasses::witnessed", _witnessed, mutates_args=())
    definition.register_fake(_witnessed)
    definition.register_autograd(_backward, setup_context=_setup)
    return _torch.operators.default_overload(definition)


def without_witness(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a compiled graph whose last output is a witness."""
    return lambda *args: compiled(*args)[:-1]
