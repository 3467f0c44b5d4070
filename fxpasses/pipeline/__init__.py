"""What a pass is and may know, and the running of a list of them."""

from .base import JointPass, Pass, SplitPass, TracedPass
from .context import STAGES, Compiler, Context, JointContext, SplitContext, TracedContext
from .observer import Observer
from .remark import Remark
from .runner import PassLike, Pipeline, name_of

__all__ = [
    "STAGES",
    "Compiler",
    "Context",
    "JointContext",
    "JointPass",
    "Observer",
    "Pass",
    "PassLike",
    "Pipeline",
    "Remark",
    "SplitContext",
    "SplitPass",
    "TracedContext",
    "TracedPass",
    "name_of",
]
