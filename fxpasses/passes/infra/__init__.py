"""What a pass is and may know, and the running of a list of them."""

from .base import Pass
from .context import Context, Remark, context_of
from .runner import Observer, PassLike, Pipeline, name_of

__all__ = ["Context", "Observer", "Pass", "PassLike", "Pipeline", "Remark", "context_of", "name_of"]
