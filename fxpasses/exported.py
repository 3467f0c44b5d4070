"""The passes on graphs that the user holds."""

from collections.abc import Iterable
from typing import TypeVar

from torch.export import ExportedProgram
from torch.fx import GraphModule

from . import _torch
from .errors import FxPassesError
from .passes import pipeline_of
from .pipeline import STAGES, PassLike, Pipeline
from .recording import PassLog, saved_in_unsplit
from .report import GraphReport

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
    for context_type in STAGES.values():
        graph_module = pipeline.run(
            graph_module, context_type(), PassLog(record) if record else None
        )
    if record:
        record.saved_before = saved_in_unsplit(original)
        record.saved_after = saved_in_unsplit(graph_module)
    if isinstance(program, ExportedProgram):
        return _torch.graphs.replace_graph(program, graph_module)
    return graph_module
