"""The passes, one file or folder each."""

from .base import Pass
from .chunk_cross_entropy import ChunkCrossEntropy
from .contiguous_before_view import ContiguousBeforeView
from .gather_max_pool_gradients import GatherMaxPoolGradients
from .pack_saved_tensors import PackSavedTensors
from .prune_saved_inputs import PruneSavedInputs
from .recompute_cheap_activations import RecomputeCheapActivations
from .save_original_weights import SaveOriginalWeights
from .transpose_frozen_convolutions import TransposeFrozenConvolutions
from .unsafe_view import UnsafeView

__all__ = ["ContiguousBeforeView", "Pass", "PruneSavedInputs", "UnsafeView", "default_passes"]


def default_passes() -> list[Pass]:
    """A new list of the passes that run when none are named, in their order."""
    return [
        UnsafeView(),
        ChunkCrossEntropy(),
        ContiguousBeforeView(),
        TransposeFrozenConvolutions(),
        GatherMaxPoolGradients(),
        PruneSavedInputs(),
        SaveOriginalWeights(),
        RecomputeCheapActivations(),
        PackSavedTensors(),
    ]
