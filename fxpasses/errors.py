"""The errors that fxpasses raises."""


class FxPassesError(Exception):
    """Bad input, or a pass that failed."""


class UnsafeRewriteError(FxPassesError):
    """Going on would lose a write or give a wrong gradient."""


class MemoryBudgetError(FxPassesError):
    """The step does not fit its `memory_budget`. With `least_bytes` it would."""

    def __init__(self, message: str, least_bytes: int = 0) -> None:
        super().__init__(message)
        self.least_bytes = least_bytes
