"""The passes, one file each."""

from .base import Pass
from .contiguous_before_view import ContiguousBeforeView
from .prune_saved_inputs import PruneSavedInputs
from .unsafe_view import UnsafeView

__all__ = ["ContiguousBeforeView", "Pass", "PruneSavedInputs", "UnsafeView", "default_passes"]


def default_passes() -> list[Pass]:
    """A new list of the passes that run when none are named, in their order."""
    return [UnsafeView(), ContiguousBeforeView(), PruneSavedInputs()]
