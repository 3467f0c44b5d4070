"""Operators that let one trace hold two forms of a computation, with both of their gradients.

`fork` starts the two forms and `either` ends them, so each is the other's gradient. The joint stage
keeps one form and removes both operators. Run as they are, they compute with the second form.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch


class Markers(NamedTuple):
    fork: Any
    either: Any


def _fork(value: Tensor, site: int) -> tuple[Tensor, Tensor]:
    return value.clone(), value.clone()


def _either(first: Tensor, second: Tensor, site: int) -> Tensor:
    return (first if site < 0 else second).clone()


def _keep_site(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.site = inputs[-1]


@functools.cache
def markers() -> Markers:
    """They are registered on first use, so that importing fxpasses registers nothing."""
    fork = torch.library.custom_op("fxpasses::fork", _fork, mutates_args=())
    either = torch.library.custom_op("fxpasses::either", _either, mutates_args=())
    fork.register_fake(_fork)
    either.register_fake(_either)
    fork.register_autograd(lambda ctx, *g: (either(*g, ctx.site), None), setup_context=_keep_site)
    either.register_autograd(lambda ctx, g: (*fork(g, ctx.site), None), setup_context=_keep_site)
    return Markers(*map(_torch.operators.default_overload, (fork, either)))
