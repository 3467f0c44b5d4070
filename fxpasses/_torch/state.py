"""The hidden state of tensors and modules: version counters, hooks and wrappers."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from .symbols import load


def version_of(tensor: torch.Tensor) -> int:
    """How many in-place writes the tensor and its views have had; 0 where none are counted."""
    return 0 if tensor.is_inference() else tensor._version


def with_base(tensor: torch.Tensor) -> list[torch.Tensor]:
    return [tensor] if tensor._base is None else [tensor, tensor._base]


def saved_by(grad_fn: Any) -> list[Any]:
    """What a compiled graph's autograd node holds, without running any unpack hook."""
    try:
        return [saved.data for saved in getattr(grad_fn, "_raw_saved_tensors", ())]
    except RuntimeError:  # Backward has run and freed them.
        return []


def saved_slots(grad_fn: Any) -> list[Any]:
    """The tensors that any autograd node has saved, as objects that take hooks and have none."""
    kind: Any = type(grad_fn)
    try:
        found = [getattr(grad_fn, name) for name in _saved_names(kind)]
    except RuntimeError:  # Backward has run and freed them.
        return []
    slots = (slot for each in found for slot in (each if isinstance(each, tuple) else [each]))
    return [slot for slot in slots if slot.unpack_hook is None and slot.data is not None]


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def position_of(grad_fn: Any = None) -> int:
    """Backward runs the nodes with higher ones first. By default it is that of the next node."""
    return torch.autograd._get_sequence_nr() if grad_fn is None else grad_fn._sequence_nr()


def holders_of(tensor: torch.Tensor) -> int:
    """How many tensors have its storage."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) - 1


def alias_of(tensor: torch.Tensor) -> torch.Tensor:
    """From a dispatch mode: one with no history that shares its memory and version counter."""
    with torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.ADInplaceOrView, False):
        return tensor.detach()


def version_probe(tensor: torch.Tensor) -> torch.Tensor:
    """The same, but it holds no memory."""
    probe = alias_of(tensor)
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


def has_saved_tensor_hooks() -> bool:
    """Whether the user's hooks, such as a checkpoint's in eager code, take what autograd saves."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def random_state(device: torch.device) -> torch.Tensor:
    """A fake tensor like the state of the device's generator."""
    with load("unset_fake")():
        is_own = device.type not in ("cpu", "meta")
        state = (torch.get_device_module(device) if is_own else torch).get_rng_state()
    return torch.empty(state.shape, dtype=state.dtype, device="cpu")


def has_hooks(module: torch.nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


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


def is_compile_wrapper(module: torch.nn.Module) -> bool:
    """Whether `torch.compile(model)` has returned it."""
    return "_orig_mod" in module._modules


def uncompiled(model: Any) -> Any:
    """`model` without the `torch.compile` that may already wrap it."""
    model = getattr(model, "_orig_mod", model)
    return model._call_impl if getattr(model, "_compiled_call_impl", None) else model


def call_of(module: torch.nn.Module) -> Callable[..., Any]:
    """What runs the module's hooks and its `forward`."""
    return module._call_impl


def compiled_call_of(module: torch.nn.Module) -> Callable[..., Any] | None:
    return module._compiled_call_impl


def set_compiled_call(module: torch.nn.Module, call: Callable[..., Any] | None) -> None:
    """In the slot that `Module.compile` fills. No state dict, copy or pickle has it."""
    module._compiled_call_impl = call


def in_custom_function() -> bool:
    """Whether an `autograd.Function`'s forward is running. That stops forward-mode AD too."""
    modes = (
        torch.is_grad_enabled(),
        torch._C._is_fwd_grad_enabled(),
        torch.is_inference_mode_enabled(),
    )
    return not any(modes)


def set_allocator_default(setting: str) -> None:
    """For CUDA's allocator, unless it has been given any."""
    if not torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]:
        torch._C._accelerator_setAllocatorSettings(setting)
