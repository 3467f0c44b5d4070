"""The passes, one file or folder each."""

from collections.abc import Iterable

from .chunk_cross_entropy import ChunkCrossEntropy
from .contiguous_before_view import ContiguousBeforeView
from .cut_into_segments import CutIntoSegments
from .drop_causal_masks import DropCausalMasks
from .free_buffers_early import FreeBuffersEarly
from .gather_max_pool_gradients import GatherMaxPoolGradients
from .infra import Pass, PassLike, Pipeline
from .pack_saved_tensors import PackSavedTensors
from .prune_saved_inputs import PruneSavedInputs
from .recompute_cheap_activations import RecomputeCheapActivations
from .required.defer_copied_views import DeferCopiedViews
from .required.detach_returned_logits import DetachReturnedLogits
from .required.keep_choices import KeepChoices
from .required.keep_complex_layouts import KeepComplexLayouts
from .required.make_indices_contiguous import MakeIndicesContiguous
from .required.run_linked_inputs_eagerly import RunLinkedInputsEagerly
from .required.share_seeds import ShareSeeds
from .save_original_weights import SaveOriginalWeights
from .tile_large_tensors import TileLargeTensors
from .transpose_frozen_convolutions import TransposeFrozenConvolutions
from .unsafe_view import UnsafeView

__all__ = ["ContiguousBeforeView", "Pass", "PruneSavedInputs", "UnsafeView", "default_passes"]


def default_passes() -> list[Pass]:
    """A new list of the passes that run when none are named, in their order."""
    return [
        UnsafeView(),
        DropCausalMasks(),
        ChunkCrossEntropy(),
        TileLargeTensors(),
        CutIntoSegments(),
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
    # Cuts are positions in the graph, so no pass may change it after they are chosen.
    chosen = sorted(pipeline.passes, key=lambda item: isinstance(item, CutIntoSegments))
    first: list[Pass] = [DeferCopiedViews(), ShareSeeds(), KeepChoices(), KeepComplexLayouts()]
    if any(isinstance(item, ChunkCrossEntropy) for item in chosen):
        first.append(DetachReturnedLogits())
    last = [RunLinkedInputsEagerly(), MakeIndicesContiguous()]
    return Pipeline([*first, *chosen, *last], pipeline.defaults.values())
