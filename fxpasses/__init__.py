"""FX graph passes and a torch.compile backend: safe views and less memory saved for backward."""

from .aot import decompositions, partition
from .backend import Backend
from .errors import FxPassesError, UnsafeRewriteError
from .explain import explain
from .exported import apply
from .guard import safe_views
from .no_need_buffer import mark_no_need_buffer
from .passes import ContiguousBeforeView, Pass, PruneSavedInputs, UnsafeView, default_passes
from .per_sample import clipped_grad_sum, per_sample_grads
from .report import Report

__version__ = "0.1.0"

__all__ = [
    "Backend",
    "ContiguousBeforeView",
    "FxPassesError",
    "Pass",
    "PruneSavedInputs",
    "Report",
    "UnsafeRewriteError",
    "UnsafeView",
    "apply",
    "clipped_grad_sum",
    "decompositions",
    "default_passes",
    "explain",
    "mark_no_need_buffer",
    "partition",
    "per_sample_grads",
    "safe_views",
]
