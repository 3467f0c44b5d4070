"""A tensor's version counter and hidden state."""

from collections.abc import Callable
from typing import Any

import torch


def version_of(tensor: torch.Tensor) -> int:
    """How many in-place writes the tensor and its views have had; 0 where none are counted."""
    return 0 if tensor.is_inference() else tensor._version


def saved_by(grad_fn: Any) -> list[Any]:
    """What a compiled graph's autograd node holds, without running any unpack hook."""
    try:
        return [saved.data for saved in getattr(grad_fn, "_raw_saved_tensors", ())]
    except RuntimeError:  # Backward has run and freed them.
        return []


def version_probe(tensor: torch.Tensor) -> torch.Tensor:
    """From a dispatch mode: a tensor that shares the version counter, but holds no memory."""
    with torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.ADInplaceOrView, False):
        probe = tensor.detach()
    probe.data = tensor.new_empty(0)
    return probe


def set_lazy_bits(tensor: torch.Tensor, conj: bool, neg: bool) -> None:
    torch._C._set_conj(tensor, conj)
    torch._C._set_neg(tensor, neg)


def gradient_hooks(tensor: torch.Tensor) -> dict[int, Callable[..., Any]]:
    """What `register_hook` added. Autograd reads this very dict."""
    return tensor._backward_hooks or {}


def post_accumulate_hooks(tensor: torch.Tensor) -> dict[int, Callable[..., Any]]:
    """What `register_post_accumulate_grad_hook` added. Autograd reads this very dict."""
    return tensor._post_accumulate_grad_hooks or {}
