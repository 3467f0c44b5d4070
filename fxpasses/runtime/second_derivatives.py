"""Making a second derivative through a compiled graph raise, where it would be left out.

AOTAutograd computes none. It raises for one only if autograd reaches its backward, which it links
just to those saved tensors and incoming gradients that take a gradient. A plan may save none such.
So under `create_graph` the incoming gradients get a zero added that depends on every input.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch


def refusing_second_derivatives(compiled: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        trained = [arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad]
        if not trained:
            return compiled(*args)
        earlier = _makers(trained)
        with torch.enable_grad():
            hook = functools.partial(_linked, _Link.apply(*trained))
        results = compiled(*args)
        # A gradient also comes in through an input that the graph has written to.
        for node in _makers([*results, *trained]) - earlier:
            node.register_prehook(hook)
        return results

    return run


def _makers(values: Iterable[Any]) -> set[Any]:
    """A write to a view replaces its autograd node, so its base's counts too."""
    made = [value for value in values if getattr(value, "grad_fn", None) is not None]
    return {each.grad_fn for tensor in made for each in _torch.state.with_base(tensor)} - {None}


def _linked(link: Tensor, gradients: Sequence[Tensor | None]) -> tuple[Any, ...] | None:
    if not torch.is_grad_enabled():
        return None
    return tuple(each if each is None else each + link.sum().to(each.dtype) for each in gradients)


class _Link(torch.autograd.Function):
    """An empty tensor that autograd takes to depend on `inputs`, of which it keeps none alive."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return (None,) * len(ctx.needs_input_grad)
