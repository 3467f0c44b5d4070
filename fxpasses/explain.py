"""Asking what the passes would do, without compiling or changing anything."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from . import _torch
from .backend.compilation import Compilation
from .backend.garbage_collection import collecting_rarely
from .backend.reporting import compile_and_record
from .errors import FxPassesError
from .exported import rewrite
from .graph.storage import storage_of
from .passes import pipeline_of
from .pipeline import PassLike, Pipeline
from .recording import Places, Recorder
from .report import GraphReport, Report
from .runtime.rollback import rolled_back


def explain(
    model_or_program: Callable[..., Any] | ExportedProgram,
    args: tuple[Any, ...] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    passes: Iterable[PassLike] | None = None,
    dynamic: bool | None = None,
) -> Report:
    """Report what the passes do, and what is saved for backward before and after them.

    A model or function is traced as the backend would, and runs forward once on `args`.
    For an `ExportedProgram` or a `GraphModule` the report is that of `apply`; with `args`, the
    graphs of compiling the result follow.
    """
    _check_arguments(model_or_program, args, kwargs)
    pipeline = pipeline_of(passes)
    model: Any = model_or_program
    graphs = []
    if isinstance(model_or_program, ExportedProgram | GraphModule):
        graphs.append(GraphReport(f"apply on the {_kind(model)}"))
        model = rewrite(model, pipeline, graphs[0])
        if args is None and kwargs is None:
            return Report(graphs)
        model = model.module() if isinstance(model, ExportedProgram) else model
    new_codes: list[CodeType] = []
    with (
        collecting_rarely(),
        _torch.dynamo.scratch_dynamo(new_codes) as isolation,
        rolled_back(model, args, kwargs) as watch,
    ):
        backend = _Tracer(pipeline, new_codes, watch)
        traced = torch.compile(
            _torch.modules.uncompiled(model), backend=backend, dynamic=dynamic, **isolation
        )
        traced(*args or (), **kwargs or {})
    return Report(graphs + backend.graphs)


class _Tracer:
    """A backend that makes the graphs which Inductor would get, but runs Dynamo's, for speed."""

    __name__ = "fxpasses"

    def __init__(
        self, pipeline: Pipeline, new_codes: list[CodeType], watch: Callable[..., None]
    ) -> None:
        self.graphs: list[GraphReport] = []
        self._pipeline, self._new_codes, self._watch = pipeline, new_codes, watch
        self._saved_outputs: set[Any] = set()
        self._places = Places(lambda tensor: storage_of(tensor) in self._saved_outputs)

    def __call__(self, graph_module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        code = _torch.dynamo.compiling_code()
        if code is not None and not _torch.cache_entries(code):
            self._new_codes.append(code)
        self._watch(inputs)
        original = _torch.graphs.copy_graph_module(graph_module)
        recorder = Recorder(self._places.of(graph_module, inputs), is_for_inductor=True)
        with _torch.dynamo.with_own_errors():
            compilation = Compilation(self._pipeline, "inductor", {}, inputs, generates_code=False)
            self.graphs.append(compile_and_record(compilation, graph_module, recorder)[1])
        saved = recorder.saved_outputs

        def run(*args: Any) -> Any:
            results = original.forward(*args)
            kept = (result for i, result in enumerate(results) if i in saved)
            self._saved_outputs.update(storage_of(t) for t in kept if type(t) is torch.Tensor)
            return results

        return run


def _kind(program: object) -> str:
    return "ExportedProgram" if isinstance(program, ExportedProgram) else "GraphModule"


def _check_arguments(model: object, args: object, kwargs: object) -> None:
    is_program = isinstance(model, ExportedProgram | GraphModule)
    if not (is_program or callable(model)) or isinstance(model, type | torch.jit.ScriptModule):
        raise FxPassesError(
            "explain takes an nn.Module, a function, an ExportedProgram or a GraphModule, "
            f"not {type(model).__name__}"
        )
    if args is None and kwargs is None and not is_program:
        raise FxPassesError("explain needs example inputs for a model: explain(model, (x,))")
    if args is not None and not isinstance(args, tuple):
        raise FxPassesError(f"args must be a tuple such as (x,), not {type(args).__name__}")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise FxPassesError(f"kwargs must be a dict, not {type(kwargs).__name__}")
