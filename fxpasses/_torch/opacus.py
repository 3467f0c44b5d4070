"""The private attributes of Opacus's wrappers."""

from typing import Any

import torch


def wrapped_by_opacus(wrapper: Any) -> torch.nn.Module:
    return wrapper._module


def last_step_was_skipped(dp_optimizer: Any) -> bool:
    return dp_optimizer._is_last_step_skipped
