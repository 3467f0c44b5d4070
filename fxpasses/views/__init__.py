"""Mending the views that no backend gets to see, by a dispatch mode that copies them."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch

from .. import _torch
from ..graph.describe import running_source
from ..graph.strides import FALLIBLE_VIEWS, describe_layout, forbidden_view
from ..ops.dispatch import EagerMode, is_plain, plain_tensors, written_tensors
from ..passes.infra import Remark
from ..report.data import GraphReport
from ..report.report import Report
from ..runtime.linked_copies import Copies
from .fake_views import lenient_fake_views

log = logging.getLogger("fxpasses")

VIEW_ERROR = "view size is not compatible"


class ViewMode(EagerMode):
    def __init__(self) -> None:
        super().__init__()
        self.copies = Copies()
        self.records: list[GraphReport] = []  # One for each open block.

    def call(self, op: Any, args: Any, kwargs: Any) -> Any:
        if self.copies:
            self.copies.check_for_unseen_writes()
        if op in FALLIBLE_VIEWS and is_plain(args[0]):
            return self._view(op, *args)
        if not self.copies:
            return self._run(op, args, kwargs)
        if torch.Tag.inplace_view in getattr(op, "tags", ()) and is_plain(args[0]):
            self.copies.expect_write(args[0])
        written = written_tensors(op, args, kwargs)
        for tensor in written:
            self.copies.refuse_unsafe_write(tensor)
        result = self._run(op, args, kwargs)
        for tensor in written:
            self.copies.pass_on(tensor)
        return result

    def _view(self, op: Any, base: torch.Tensor, *rest: Any) -> torch.Tensor:
        wanted = None if rest and base.is_contiguous() else forbidden_view(op, (base, *rest))
        if wanted is None:
            return op(base, *rest)
        source = running_source()
        copy = base.clone(memory_format=torch.contiguous_format)
        self.copies.add(base, copy, source)
        reason = f"copied: {describe_layout(base)} forbid {wanted}"
        remark = Remark("ContiguousBeforeView", True, reason, source, "", "")
        if remark not in self.records[0].remarks:
            log.info("%s: %s", source, reason)
        for record in self.records:
            if remark not in record.remarks:
                record.remarks.append(remark)
        return op(copy, *rest)

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except RuntimeError as error:
            tensors = plain_tensors(args)
            is_op = isinstance(op, _torch.OpOverload)
            may_repeat = is_op and not _torch.operators.schema(op).is_mutable
            if not (VIEW_ERROR in str(error) and tensors and may_repeat):
                raise
        # The kernel made the view itself, out of this mode's sight. Run it again in sight.
        with self:
            return _torch.operators.call_kernel(op, tensors[0].device, args, kwargs)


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
        mode.records.append(record)
        stack.callback(mode.records.pop)
        yield Report([record])
        mode.copies.check_for_unseen_writes()
