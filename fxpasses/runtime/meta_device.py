"""Tracing a model that is on the meta device as if it were on a GPU."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import _torch
from ..graph.nodes import aten

_ATTENTION = torch.nn.functional.scaled_dot_product_attention


@contextlib.contextmanager
def meta_as_gpu(inputs: Sequence[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if any(isinstance(value, Tensor) and value.is_meta for value in inputs):
            stack.enter_context(_torch.operators.differentiable_on_meta())
            stack.enter_context(_FusedAttention())
        yield


def fusing_attention() -> contextlib.AbstractContextManager[Any]:
    """For calls that a mode does not see, such as those of a checkpoint in backward."""
    return mock.patch.object(torch.nn.functional, _ATTENTION.__name__, _fused)


class _FusedAttention(TorchFunctionMode):
    """PyTorch has no kernel to pick there, so it would trace matrices of all the scores."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not torch.nn.functional.multi_head_attention_forward:
            return (_fused if func is _ATTENTION else func)(*args, **kwargs or {})
        # A mode does not see the calls that a function makes.
        with fusing_attention():
            return func(*args, **kwargs or {})


def _fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if not query.is_meta or query.ndim != 4 or query.dtype == torch.float64:
        settings = attn_mask, dropout_p, is_causal
        return _ATTENTION(query, key, value, *settings, scale=scale, enable_gqa=enable_gqa)
    if attn_mask is None and query.dtype != torch.float32 and query.size(3) == value.size(3):
        flash = aten._scaled_dot_product_flash_attention
        return flash(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
        attn_mask = attn_mask.expand(*query.shape[:3], key.size(2))
    efficient = aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]
