"""Wrappers and hooks that serve an ordinary backward, and compute nothing."""

import sys
from typing import Any

from torch import nn

from .. import _torch
from ..errors import UnsafeRewriteError

BYPASSED_HOOKS = ("torch.distributed.fsdp", "opacus")


def bypass_wrappers(root: nn.Module) -> None:
    """The caller restores the modules' attributes."""
    for module in root.modules():
        _torch.modules.remove_hooks(module, BYPASSED_HOOKS)
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            vars(module)["forward"] = module.module
        elif _is_opacus_sampler(module):
            vars(module)["forward"] = _torch.opacus.wrapped_by_opacus(module)


def check_batch_is_first(model: nn.Module) -> None:
    """Opacus's flag is about each layer's input, and does not say where a batch's samples are."""
    for module in model.modules():
        # With `wrap_model=False` only the hooks lead to the flag.
        owners: list[Any] = [module, *_torch.modules.forward_hook_owners(module)]
        if any(_is_opacus_sampler(owner) and not owner.batch_first for owner in owners):
            raise UnsafeRewriteError(
                "Opacus was given batch_first=False, but samples are split along the first "
                "dimension. Pass tensors with the batch first, transpose them in forward, and set "
                "batch_first=True."
            )


def _is_opacus_sampler(value: object) -> bool:
    base = sys.modules.get("opacus.grad_sample.gsm_base")  # Opacus is optional.
    if base is None:
        return False
    # Before Opacus 1.6 the wrapper is the only kind.
    kind = getattr(base, "AbstractGradSampleHooks", base.AbstractGradSampleModule)
    return isinstance(value, kind)
