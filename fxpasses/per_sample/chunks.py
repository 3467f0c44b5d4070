"""The function that takes a chunk of samples, made from one sample's graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from .. import _torch
from ..analysis.nodes import outputs
from ..backend import default_backend
from ..collector import collecting_rarely
from ..passes.base import Context
from ..passes.factor_weight_gradients import KEEP_FACTORS
from ..pipeline import Pipeline
from ..report import GraphReport, Remark
from .batch import Form
from .batchable import agrees_with_autograd, make_batchable, over_samples
from .clipping import FACTORED, Gradients, Whole
from .subject import Subject
from .tracing import trace, trace_sample

# From the losses, the gradients and any further inputs to a chunk's results.
Finish = Callable[..., Any]
# From the subject as it is now, a chunk's tensors and those further inputs to the same.
Kernel = Callable[[Subject, Sequence[Tensor], Sequence[Tensor]], Any]


@collecting_rarely()
def build_kernel(
    subject: Subject,
    form: Form,
    examples: tuple[Sequence[Tensor], Sequence[Tensor]],
    pipeline: Pipeline,
    finish: Finish,
    compiler: str,
) -> tuple[Kernel, GraphReport]:
    """`examples` are a chunk's tensors and the further inputs of `finish`."""
    chunk, extras = examples
    record = GraphReport(f"one sample's gradients of {type(subject.model).__name__}")
    function: Any = None
    obstacle = "the batched graph disagrees with autograd"
    try:
        graph_module = trace_sample(subject, form, [tensor[:1] for tensor in chunk])
        context = Context(num_forward_outputs=1, remarks=record.remarks)
        graph_module = pipeline.run("joint", graph_module, context, record.snapshots)
        make_batchable(graph_module)
        if agrees_with_autograd(graph_module, subject, form, chunk):
            batched = _batched(graph_module, len(subject.tensors), len(chunk), finish)
            with _torch.without_autocast():
                function = trace(batched, [*subject.tensors, *chunk, *extras])
    except RuntimeError as error:
        if not _torch.cannot_trace(error):
            raise
        obstacle = str(error).strip().partition("\n")[0]
    if function is None:
        reason = f"samples run one at a time: {obstacle}"
        record.remarks = [Remark("per_sample", False, reason, "", "", "")]
        return functools.partial(_one_at_a_time, form, finish), record
    function.graph.eliminate_dead_code()
    function.recompile()
    if compiler == "inductor":
        function = torch.compile(function, backend=default_backend, dynamic=False)

    def kernel(subject: Subject, chunk: Sequence[Tensor], extras: Sequence[Tensor]) -> Any:
        # The trace has every cast that autocast made.
        with torch.no_grad(), torch.autocast(subject.tensors[0].device.type, enabled=False):
            return function(*subject.tensors, *chunk, *extras)

    return kernel, record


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


def _one_at_a_time(
    form: Form, finish: Finish, subject: Subject, chunk: Sequence[Tensor], extras: Sequence[Tensor]
) -> Any:
    samples = zip(*(tensor.split(1) for tensor in chunk), strict=True)
    results = [subject.loss_and_gradients(form, subject.tensors, sample) for sample in samples]
    losses, *gradients = map(torch.stack, zip(*results, strict=True))
    parts: list[Gradients] = [Whole(gradient) for gradient in gradients]
    return finish(losses, parts, *extras)
