"""The passes on graphs that the user holds."""

from collections.abc import Iterable
from typing import TypeVar

from torch.export import ExportedProgram
from torch.fx import GraphModule

from . import _torch
from .errors import FxPassesError
from .graph.joint import first_reader, gradient_nodes
from .graph.nodes import aten, data_operands
from .graph.storage import view_root
from .graph.values import tensor_nodes
from .passes import pipeline_of
from .passes.infra import Context, PassLike, Pipeline
from .passes.infra.context import STAGES
from .report.data import GraphReport, SavedTensor
from .report.recording.recorder import PassLog
from .report.recording.usage import row_of

Program = TypeVar("Program", ExportedProgram, GraphModule)


def apply(program: Program, passes: Iterable[PassLike] | None = None) -> Program:
    """Return a rewritten copy of `program` that shares its weights.

    Call it last: `run_decompositions` turns `reshape` and `_unsafe_view` back into `view`.
    """
    if not isinstance(program, ExportedProgram | GraphModule):
        raise FxPassesError(
            "apply takes a torch.export.ExportedProgram or a torch.fx.GraphModule, not "
            f"{type(program).__name__}; for a model, use torch.export.export first, or "
            'torch.compile(model, backend="fxpasses")'
        )
    return rewrite(program, pipeline_of(passes))


def rewrite(program: Program, pipeline: Pipeline, record: GraphReport | None = None) -> Program:
    original = program.graph_module if isinstance(program, ExportedProgram) else program
    graph_module = _torch.graphs.copy_graph_module(original)
    for stage in STAGES:
        observer = PassLog(record) if record else None
        graph_module = pipeline.run(graph_module, Context(stage), observer)
    if record:
        record.saved_before = _saved_in(original)
        record.saved_after = _saved_in(graph_module)
    if isinstance(program, ExportedProgram):
        return _torch.graphs.replace_graph(program, graph_module)
    return graph_module


def _saved_in(graph_module: GraphModule) -> list[SavedTensor]:
    """For a joint graph that runs as it stands, recomputing nothing."""
    backward, stand_in = gradient_nodes(graph_module.graph), aten.new_empty_strided.default
    read = {operand for node in backward for operand in data_operands(node)} - {*backward}
    saved = dict.fromkeys(view_root(n) for n in sorted(tensor_nodes(read)) if n.target != stand_in)
    return [row_of(n, first_reader(n, among=backward)) for n in saved if n.op == "call_function"]
