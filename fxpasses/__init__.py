"""FX graph passes and a torch.compile backend: safe views and less memory saved for backward."""

from .backend import Backend
from .backend.stages import decompositions, partition
from .errors import FxPassesError, HostMemoryError, MemoryBudgetError, UnsafeRewriteError
from .explain import explain
from .exported import apply
from .integrations import prepare
from .ops.custom import register_operator
from .ops.marks import mark_no_need_buffer
from .passes import ContiguousBeforeView, Pass, PruneSavedInputs, UnsafeView, default_passes
from .per_sample import clipped_grad_sum, per_sample_grads
from .report.report import Report
from .views import safe_views

__version__ = "0.1.0"

__all__ = [
    "Backend",
    "ContiguousBeforeView",
    "FxPassesError",
    "HostMemoryError",
    "MemoryBudgetError",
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
    "prepare",
    "register_operator",
    "safe_views",
]
