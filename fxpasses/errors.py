"""The errors that fxpasses raises."""


class FxPassesError(Exception):
    """Bad input, or a pass that failed."""


class UnsafeRewriteError(FxPassesError):
    """Going on would lose a write or give a wrong gradient."""
