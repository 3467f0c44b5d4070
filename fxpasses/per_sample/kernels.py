"""The function that takes a chunk of samples, and when a new one is worth its compile."""

import collections
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from .. import _torch, backend, config
from ..errors import UnsafeRewriteError
from ..graph.describe import operation_name
from ..graph.meta import KEEP_FACTORS
from ..graph.nodes import outputs
from ..ops.registry import RANDOM
from ..passes.infra import Context, Pipeline, Remark
from ..report.data import GraphReport
from ..report.recording.recorder import PassLog
from ..report.report import Report
from ..scoped import collecting_rarely
from .batch import Batch, Form, Tensors
from .clipping import FACTORED, Gradients, Whole
from .dry_run import DryRun, dry_run_of
from .refusals import check_model_is_unchanged, check_samples_are_independent
from .subject import Subject
from .tracing import trace, trace_sample
from .tracing.batchable import agrees_with_autograd, looped_nodes, make_batchable, over_samples

# From the losses, the gradients and any further inputs to a chunk's results.
Finish = Callable[..., Any]


# From the subject as it is now, a chunk's form and tensors, and those further inputs to the same.
Kernel = Callable[[Subject, Form, Tensors, Tensors], Any]


class Kernels:
    def __init__(self, pipeline: Pipeline, finish: Finish, compiler: str, report: Report) -> None:
        self._pipeline, self._finish, self._compiler = pipeline, finish, compiler
        self._report = report
        self._known: dict[Hashable, dict[DryRun, Kernel]] = collections.defaultdict(dict)
        self._misses: collections.deque[int] = collections.deque(maxlen=config.REMEMBERED_MISSES)

    def find(self, subject: Subject, batch: Batch, chunk: Tensors, extras: Tensors) -> Kernel:
        """`extras` are the further inputs of `finish`."""
        known = self._known[batch.signature]
        try:
            dry_run = dry_run_of(subject, batch)
        except (RuntimeError, ValueError, UnsafeRewriteError):
            # It names the module, if one is at fault.
            check_samples_are_independent(subject, batch)
            raise
        if dry_run in known:
            return known[dry_run]
        dry_run = dry_run_of(subject, batch)  # The first run may have filled a cache.
        if dry_run.is_random_in_python or dry_run_of(subject, batch) != dry_run:
            # Its outputs differ from run to run, which would be taken for mixing.
            check_model_is_unchanged(subject, batch)
            return self._unbatched(subject, "each run draws or changes a value in Python")
        check_samples_are_independent(subject, batch)
        if dry_run in known:
            return known[dry_run]
        self._misses.append(hash(dry_run))
        if self._misses.count(hash(dry_run)) < 2 ** (len(known) + 1 - config.FREE_GRAPHS):
            return self._unbatched(subject, "its operators or their constants keep changing")
        if dry_run.obstacle is not None:
            known[dry_run] = self._unbatched(subject, dry_run.obstacle)
        else:
            known[dry_run] = self._build(subject, batch.form, chunk, extras, dry_run)
        return known[dry_run]

    @collecting_rarely()
    def _build(
        self, subject: Subject, form: Form, chunk: Tensors, extras: Tensors, dry_run: DryRun
    ) -> Kernel:
        record, shared = _record(subject), subject.shared
        try:
            graph_module = trace_sample(subject, form, [tensor[:1] for tensor in chunk])
            if dry_run.is_random_in_backward and any(n in RANDOM for n in graph_module.graph.nodes):
                # A checkpoint rewinds the generator to repeat its dropout, which no trace shows.
                obstacle = "backward draws random numbers, as a checkpoint around dropout does"
                return self._unbatched(subject, obstacle)
            context = Context("joint", num_forward_outputs=1)
            graph_module = self._pipeline.run(graph_module, context, PassLog(record))
            make_batchable(graph_module)
            if not agrees_with_autograd(graph_module, subject, form, chunk):
                return self._unbatched(subject, "the batched graph disagrees with autograd", record)
            batched = _batched(graph_module, len(shared), len(chunk), self._finish)
            with _torch.without_autocast():
                function: Any = trace(batched, [*shared, *chunk, *extras])
        except RuntimeError as error:
            if not _torch.tracing.cannot_trace(error):
                raise
            return self._unbatched(subject, str(error).strip().partition("\n")[0], record)
        for name in dict.fromkeys(map(operation_name, looped_nodes(graph_module, len(shared)))):
            record.remarks.append(_remark(f"{name} has no batching rule, so it runs once a sample"))
        self._report.graphs.append(record)
        function.graph.eliminate_dead_code()
        function.recompile()
        if self._compiler == "inductor":
            function = torch.compile(function, backend=backend.default_backend, dynamic=False)

        def kernel(subject: Subject, _: Form, chunk: Tensors, extras: Tensors) -> Any:
            # The trace has every cast that autocast made.
            with torch.no_grad(), torch.autocast(subject.tensors[0].device.type, enabled=False):
                return function(*subject.shared, *chunk, *extras)

        return kernel

    def _unbatched(
        self, subject: Subject, obstacle: str, record: GraphReport | None = None
    ) -> Kernel:
        remark = _remark(f"samples run one at a time: {obstacle}")
        if remark not in self._report.remarks:
            record = record or _record(subject)
            record.remarks = [remark]
            self._report.graphs.append(record)
        return functools.partial(one_at_a_time, self._finish)


def _record(subject: Subject) -> GraphReport:
    return GraphReport(f"one sample's gradients of {type(subject.model).__name__}")


def _remark(reason: str) -> Remark:
    return Remark("per_sample", False, reason, "", "", "")


def _batched(
    graph_module: GraphModule, shared: int, batched: int, finish: Finish
) -> Callable[..., Any]:
    """The graph's first `shared` inputs are the same for every sample."""
    loss, *gradients = outputs(graph_module.graph)
    calls = [
        (FACTORED[node.target], node.args) if KEEP_FACTORS in node.meta else (Whole, (node,))
        for node in gradients
    ]
    needed = [argument for _, args in calls for argument in args if isinstance(argument, Node)]
    graph_module.graph.output_node().args = ((loss, *needed),)
    graph_module.graph.eliminate_dead_code()
    graph_module.recompile()

    def function(*inputs: Tensor) -> Any:
        chunk = inputs[shared : shared + batched]
        losses, *values = over_samples(graph_module, inputs[:shared], chunk)
        value = dict(zip(needed, values, strict=True))
        parts = [kind(*torch.fx.map_arg(args, value.__getitem__)) for kind, args in calls]
        return finish(losses, parts, *inputs[shared + batched :])

    return function


def one_at_a_time(
    finish: Finish, subject: Subject, form: Form, chunk: Tensors, extras: Tensors
) -> Any:
    samples = zip(*(tensor.split(1) for tensor in chunk), strict=True)
    results = [subject.loss_and_gradients(form, subject.tensors, sample) for sample in samples]
    losses, *gradients = map(torch.stack, zip(*results, strict=True))
    parts: list[Gradients] = [Whole(gradient) for gradient in gradients]
    return finish(losses, parts, *extras)
