"""The passes, one file or folder each."""

from collections.abc import Iterable

from ..pipeline import Pass, PassLike, Pipeline
from .chunk_cross_entropy import ChunkCrossEntropy
from .contiguous_before_view import ContiguousBeforeView
from .defer_copied_views import DeferCopiedViews
from .free_buffers_early import FreeBuffersEarly
from .gather_max_pool_gradients import GatherMaxPoolGradients
from .keep_lower_peak import KeepLowerPeak
from .make_indices_contiguous import MakeIndicesContiguous
from .pack_saved_tensors import PackSavedTensors
from .prune_saved_inputs import PruneSavedInputs
from .recompute_cheap_activations import RecomputeCheapActivations
from .run_linked_inputs_eagerly import RunLinkedInputsEagerly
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
        FreeBuffersEarly(),
    ]


def pipeline_of(passes: Iterable[PassLike] | None) -> Pipeline:
    """What a `passes=` argument stands for."""
    defaults = default_passes()
    return Pipeline(defaults if passes is None else passes, defaults)


def with_required_passes(pipeline: Pipeline) -> Pipeline:
    """With those that a compiled graph needs to be right, whichever others were chosen."""
    return pipeline.between(
        [DeferCopiedViews(), KeepLowerPeak()],
        [RunLinkedInputsEagerly(), MakeIndicesContiguous()],
    )
