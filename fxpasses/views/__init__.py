"""Mending the views that no backend gets to see."""

import contextlib
from collections.abc import Iterator

from .. import _torch
from ..report import GraphReport, Report
from .fake_views import lenient_fake_views
from .mode import ViewMode


@contextlib.contextmanager
def safe_views() -> Iterator[Report]:
    """Inside this block or decorated function, a view that its strides forbid is copied.

    Each copy is kept in step with its base until the outermost block ends, and is a remark in
    the report that the block yields. A write that cannot be passed on raises `UnsafeRewriteError`.
    """
    record = GraphReport("safe_views")
    with contextlib.ExitStack() as stack:
        mode = next((mode for mode in _torch.active_modes() if isinstance(mode, ViewMode)), None)
        if mode is None:
            stack.enter_context(lenient_fake_views())
            # By default autograd rebuilds a view from its strides, which a copy's would mislead.
            stack.enter_context(_torch.replaying_views(True))
            mode = stack.enter_context(ViewMode())
        stack.enter_context(mode.reporting_to(record))
        yield Report([record])
        mode.copies.check_for_unseen_writes()
