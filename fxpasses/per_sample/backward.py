"""An ordinary backward that returns its gradients, and leaves every `.grad` as it was."""

import contextlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .. import _torch
from ..errors import UnsafeRewriteError
from ..graph.nodes import reachable
from .batch import Tensors


def check_hooks(name: str, parameter: Tensor) -> None:
    """Refuse the hooks that are not a function of one gradient."""
    hooks = _torch.state.gradient_hooks(parameter).values()
    if _torch.state.post_accumulate_hooks(parameter):
        kind = "register_post_accumulate_grad_hook"
    elif any(getattr(hook, "__module__", None) == "torch.autograd.graph" for hook in hooks):
        kind = "register_multi_grad_hook"
    else:
        return
    raise UnsafeRewriteError(
        f"parameter {name!r} has a hook from {kind}, which cannot run on one sample's gradient. "
        "Remove it, or use register_hook."
    )


def gradients_of(
    loss: Tensor, stand_ins: Tensors, parameters: Tensors, bystanders: Collection[Tensor]
) -> list[Tensor]:
    """Each parameter's gradient, after its hooks. `bystanders` are other tensors the loss reads."""
    # A list or a closure may hold a parameter itself, in place of its stand-in.
    leaves = [*stand_ins, *parameters]
    starts: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    nodes = reachable(starts, lambda node: (below for below, _ in node.next_functions if below))
    # The history of a tensor that was computed beforehand must last for the next sample.
    retain = any(not tensor.is_leaf for tensor in bystanders)
    if any(isinstance(node, BackwardCFunction) for node in nodes):
        # It may run a backward of its own, as a reentrant checkpoint does. That reaches weights
        # which this graph does not show, so `autograd.grad` would skip it.
        reached = [node.variable for node in nodes if hasattr(node, "variable")]
        others = {t for t in (*reached, *bystanders) if t.is_leaf and t.requires_grad}
        with _undisturbed({*parameters, *others} - {*stand_ins}):
            found = _by_accumulating(loss, leaves, retain)
    else:
        with _undisturbed(parameters):
            gradients = torch.autograd.grad(loss, leaves, retain_graph=retain, allow_unused=True)
        found = [[] if gradient is None else [gradient] for gradient in gradients]
    results = []
    for i, (stand_in, parameter) in enumerate(zip(stand_ins, parameters, strict=True)):
        parts = [part.to_dense() for part in (*found[i], *found[i + len(parameters)])]
        total = _hooked(sum(parts[1:], parts[0]), parameter) if parts else None
        results.append(torch.zeros_like(stand_in) if total is None else total)
    return results


def _by_accumulating(loss: Tensor, leaves: Tensors, retain: bool) -> list[list[Tensor]]:
    """What arrives at each leaf. Its `.grad` may be a copy, in which no pass would find factors."""
    arrivals: list[list[Tensor]] = [[] for _ in leaves]
    with contextlib.ExitStack() as handles:
        for leaf, arrived in zip(leaves, arrivals, strict=True):
            handles.enter_context(leaf.register_hook(arrived.append))
        loss.backward(retain_graph=retain)
    return [[part for part in arrived if part is not None] for arrived in arrivals]


@contextlib.contextmanager
def _undisturbed(leaves: Iterable[Tensor]) -> Iterator[None]:
    """Set the leaves' gradients and hooks aside."""
    gradients = {leaf: leaf.grad for leaf in leaves}
    kinds = _torch.state.gradient_hooks, _torch.state.post_accumulate_hooks
    tables = [(table, dict(table)) for leaf in gradients for kind in kinds if (table := kind(leaf))]
    try:
        for leaf in gradients:
            leaf.grad = None
        for table, _ in tables:
            table.clear()
        yield
    finally:
        for leaf, gradient in gradients.items():
            leaf.grad = gradient
        for table, hooks in tables:
            table.update(hooks)


def _hooked(gradient: Tensor, parameter: Tensor) -> Tensor:
    for hook in list(_torch.state.gradient_hooks(parameter).values()):
        gradient = gradient.clone()  # The hook may write to it, and two parameters may share it.
        with torch.no_grad():
            replacement = hook(gradient)
        gradient = gradient if replacement is None else replacement
    return gradient
