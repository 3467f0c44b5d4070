"""The errors that fxpasses raises."""

import torch


class FxPassesError(Exception):
    """Bad input, or a pass that failed."""


class UnsafeRewriteError(FxPassesError):
    """Going on would lose a write or give a wrong gradient."""


class MemoryBudgetError(FxPassesError):
    """The step does not fit its `memory_budget`. With `least_bytes` it would.

    So would about `largest_batch` rows of this length. That is 0 if none would, or none is known.
    """

    def __init__(self, message: str, least_bytes: int = 0, largest_batch: int = 0) -> None:
        super().__init__(message)
        self.least_bytes, self.largest_batch = least_bytes, largest_batch


class HostMemoryError(FxPassesError):
    """The machine cannot pin as much of the `host_budget` as the step is planned to use."""


class OutOfMemoryError(MemoryBudgetError, torch.OutOfMemoryError):
    """Under `"auto"`. Tools that look for a batch size catch it as they catch PyTorch's own."""
