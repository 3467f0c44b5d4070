"""Finding the kernel for a call, and deciding when a new one is worth its compile."""

import collections
import functools
from collections.abc import Hashable, Sequence

from torch import Tensor

from ..errors import UnsafeRewriteError
from ..pipeline import Pipeline
from ..report import GraphReport, Remark, Report
from .batch import Batch
from .chunks import Finish, Kernel, build_kernel, one_at_a_time
from .refusals import check_model_is_unchanged, check_samples_are_independent
from .rehearsal import Rehearsal, rehearse
from .subject import Subject

# For each shape of sample, this many graphs are compiled at first sight. Each further one must
# recur twice as often as the last among the recent calls that had none, which bounds their number.
FREE_GRAPHS = 8
REMEMBERED_MISSES = 1024


class Kernels:
    def __init__(self, pipeline: Pipeline, finish: Finish, compiler: str, report: Report) -> None:
        self._pipeline, self._finish, self._compiler = pipeline, finish, compiler
        self._report = report
        self._known: dict[Hashable, dict[Rehearsal, Kernel]] = collections.defaultdict(dict)
        self._misses: collections.deque[int] = collections.deque(maxlen=REMEMBERED_MISSES)

    def find(
        self, subject: Subject, batch: Batch, examples: tuple[Sequence[Tensor], Sequence[Tensor]]
    ) -> Kernel:
        """`examples` are a chunk's tensors and the further inputs of `finish`."""
        known = self._known[batch.signature]
        try:
            rehearsal = rehearse(subject, batch)
        except (RuntimeError, ValueError, UnsafeRewriteError):
            # It names the module, if one is at fault.
            check_samples_are_independent(subject, batch)
            raise
        if rehearsal in known:
            return known[rehearsal]
        rehearsal = rehearse(subject, batch)  # The first run may have filled a cache.
        if rehearsal.is_random_in_python or rehearse(subject, batch) != rehearsal:
            # Its outputs differ from run to run, which would be taken for mixing.
            check_model_is_unchanged(subject, batch)
            return self._unbatched(subject, "each run draws or changes a value in Python")
        check_samples_are_independent(subject, batch)
        if rehearsal in known:
            return known[rehearsal]
        self._misses.append(hash(rehearsal))
        if self._misses.count(hash(rehearsal)) < 2 ** (len(known) + 1 - FREE_GRAPHS):
            return self._unbatched(subject, "its operators or their constants keep changing")
        known[rehearsal] = self._build(subject, batch, examples, rehearsal)
        return known[rehearsal]

    def _build(
        self,
        subject: Subject,
        batch: Batch,
        examples: tuple[Sequence[Tensor], Sequence[Tensor]],
        rehearsal: Rehearsal,
    ) -> Kernel:
        if rehearsal.obstacle is not None:
            return self._unbatched(subject, rehearsal.obstacle)
        record = _record(subject)
        kernel = build_kernel(
            subject,
            batch.form,
            rehearsal,
            examples,
            self._pipeline,
            self._finish,
            self._compiler,
            record,
        )
        if isinstance(kernel, str):
            return self._unbatched(subject, kernel, record)
        self._report.graphs.append(record)
        return kernel

    def _unbatched(
        self, subject: Subject, obstacle: str, record: GraphReport | None = None
    ) -> Kernel:
        remark = Remark("per_sample", False, f"samples run one at a time: {obstacle}", "", "", "")
        if remark not in self._report.remarks:
            record = record or _record(subject)
            record.remarks = [remark]
            self._report.graphs.append(record)
        return functools.partial(one_at_a_time, self._finish)


def _record(subject: Subject) -> GraphReport:
    return GraphReport(f"one sample's gradients of {type(subject.model).__name__}")
