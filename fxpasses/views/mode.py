"""The dispatch mode that copies forbidden views in eager code."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch

from .. import _torch
from ..graph.source import running_source
from ..graph.strides import FALLIBLE_VIEWS, describe_layout, forbidden_view
from ..report import GraphReport, Remark
from ..runtime.dispatch_mode import EagerMode
from ..runtime.linked_copies import Copies
from ..runtime.writes import is_plain, written_tensors

log = logging.getLogger("fxpasses")

VIEW_ERROR = "view size is not compatible"


class ViewMode(EagerMode):
    def __init__(self) -> None:
        super().__init__()
        self.copies = Copies()
        self._records: list[GraphReport] = []

    @contextlib.contextmanager
    def reporting_to(self, record: GraphReport) -> Iterator[None]:
        self._records.append(record)
        try:
            yield
        finally:
            self._records.pop()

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
        if remark not in self._records[0].remarks:
            log.info("%s: %s", source, reason)
        for record in self._records:
            if remark not in record.remarks:
                record.remarks.append(remark)
        return op(copy, *rest)

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except RuntimeError as error:
            tensors = [leaf for leaf in _torch.pytree.tree_leaves(args) if is_plain(leaf)]
            may_repeat = (
                isinstance(op, _torch.OpOverload) and not _torch.operators.schema(op).is_mutable
            )
            if not (VIEW_ERROR in str(error) and tensors and may_repeat):
                raise
        # The kernel made the view itself, out of this mode's sight. Run it again in sight.
        with self:
            return _torch.operators.call_kernel(op, tensors[0].device, args, kwargs)
