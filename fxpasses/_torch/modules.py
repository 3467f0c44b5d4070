"""A module's hooks and wrappers."""

import inspect
from typing import Any

import torch


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def forward_hook_owners(module: torch.nn.Module) -> list[object]:
    """The objects whose methods are the module's forward hooks."""
    return [hook.__self__ for hook in module._forward_hooks.values() if inspect.ismethod(hook)]


def remove_hooks(module: torch.nn.Module, packages: tuple[str, ...]) -> None:
    """Take off the hooks that these packages registered."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks, module._backward_hooks):
        for key, hook in list(hooks.items()):
            function = getattr(hook, "func", hook)
            if str(getattr(function, "__module__", "")).startswith(packages):
                del hooks[key]


def uncompiled(model: Any) -> Any:
    """`model` without the `torch.compile` that may already wrap it."""
    model = getattr(model, "_orig_mod", model)
    return model._call_impl if getattr(model, "_compiled_call_impl", None) else model
