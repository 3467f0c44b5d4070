"""The function that takes a chunk of samples, made from one sample's graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from .. import _torch, backend
from ..backend.garbage_collection import collecting_rarely
from ..graph.listing import operation_name
from ..graph.meta import KEEP_FACTORS
from ..graph.nodes import is_random, outputs
from ..pipeline import JointContext, Pipeline
from ..recording import PassLog
from ..report import GraphReport, Remark
from .batch import Form
from .batchable import agrees_with_autograd, looped_nodes, make_batchable, over_samples
from .clipping import FACTORED, Gradients, Whole
from .rehearsal import Rehearsal
from .subject import Subject
from .tracing import trace, trace_sample

# From the losses, the gradients and any further inputs to a chunk's results.
Finish = Callable[..., Any]
# From the subject as it is now, a chunk's form and tensors, and those further inputs to the same.
Kernel = Callable[[Subject, Form, Sequence[Tensor], Sequence[Tensor]], Any]


@collecting_rarely()
def build_kernel(
    subject: Subject,
    form: Form,
    rehearsal: Rehearsal,
    examples: tuple[Sequence[Tensor], Sequence[Tensor]],
    pipeline: Pipeline,
    finish: Finish,
    compiler: str,
    record: GraphReport,
) -> Kernel | str:
    """The kernel, or why there is none. `examples` are a chunk and `finish`'s further inputs."""
    chunk, extras = examples
    shared = subject.shared
    try:
        graph_module = trace_sample(subject, form, [tensor[:1] for tensor in chunk])
        if rehearsal.is_random_in_backward and any(map(is_random, graph_module.graph.nodes)):
            # A checkpoint rewinds the generator to repeat its dropout, which no trace shows.
            return "backward draws random numbers, as a checkpoint around dropout does"
        context = JointContext(num_forward_outputs=1)
        graph_module = pipeline.run(graph_module, context, PassLog(record))
        make_batchable(graph_module)
        if not agrees_with_autograd(graph_module, subject, form, chunk):
            return "the batched graph disagrees with autograd"
        batched = _batched(graph_module, len(shared), len(chunk), finish)
        with _torch.without_autocast():
            function: Any = trace(batched, [*shared, *chunk, *extras])
    except RuntimeError as error:
        if not _torch.tracing.cannot_trace(error):
            raise
        return str(error).strip().partition("\n")[0]
    record.remarks += _remarks_on_loops(graph_module, len(shared))
    function.graph.eliminate_dead_code()
    function.recompile()
    if compiler == "inductor":
        function = torch.compile(function, backend=backend.default_backend, dynamic=False)

    def kernel(subject: Subject, _: Form, chunk: Sequence[Tensor], extras: Sequence[Tensor]) -> Any:
        # The trace has every cast that autocast made.
        with torch.no_grad(), torch.autocast(subject.tensors[0].device.type, enabled=False):
            return function(*subject.shared, *chunk, *extras)

    return kernel


def _remarks_on_loops(graph_module: GraphModule, shared: int) -> list[Remark]:
    names = dict.fromkeys(map(operation_name, looped_nodes(graph_module, shared)))
    reasons = (f"{name} has no batching rule, so it runs once a sample" for name in names)
    return [Remark("per_sample", False, reason, "", "", "") for reason in reasons]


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
    finish: Finish, subject: Subject, form: Form, chunk: Sequence[Tensor], extras: Sequence[Tensor]
) -> Any:
    samples = zip(*(tensor.split(1) for tensor in chunk), strict=True)
    results = [subject.loss_and_gradients(form, subject.tensors, sample) for sample in samples]
    losses, *gradients = map(torch.stack, zip(*results, strict=True))
    parts: list[Gradients] = [Whole(gradient) for gradient in gradients]
    return finish(losses, parts, *extras)
