"""Asking what the passes would do, without compiling or changing anything."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from . import _torch
from .backend.compilation import Compilation
from .backend.garbage_collection import collecting_rarely
from .backend.reporting import compile_and_record
from .errors import FxPassesError
from .exported import rewrite
from .graph.nodes import outputs
from .graph.storage import storage_of, storages_of
from .memory.agenda import Agenda, Call
from .memory.budget import Budget, parse_budget
from .memory.course import Course
from .passes import pipeline_of
from .pipeline import PassLike, Pipeline
from .recording import Journal, Places, Recorder
from .report import GraphReport, Report
from .runtime.meta_device import meta_as_gpu
from .runtime.rollback import rolled_back


def explain(
    model_or_program: Callable[..., Any] | ExportedProgram,
    args: tuple[Any, ...] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    passes: Iterable[PassLike] | None = None,
    dynamic: bool | None = None,
    memory_budget: float | str | None = None,
) -> Report:
    """Report what the passes do, and what is saved for backward before and after them.

    A model or function is traced as the backend would, and runs forward once on `args`.
    For an `ExportedProgram` or a `GraphModule` the report is that of `apply`; with `args`, the
    graphs of compiling the result follow.

    With a `memory_budget` it also tells whether a step fits, what is repeated for that, and what
    other budgets would cost in time. A model on the meta device is sized as if it were on a GPU.
    """
    _check_arguments(model_or_program, args, kwargs)
    pipeline, budget = pipeline_of(passes), parse_budget(memory_budget)
    if budget is not None and args is None and kwargs is None:
        raise FxPassesError("a memory_budget needs example inputs, which give the step's sizes")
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
        backend = _Tracer(pipeline, budget, new_codes, watch)
        traced = torch.compile(
            _torch.modules.uncompiled(model), backend=backend, dynamic=dynamic, **isolation
        )
        traced(*args or (), **kwargs or {})
    return Report(graphs + backend.journal.graphs())


class _Tracer:
    """A backend that makes the graphs which Inductor would get, but runs Dynamo's, for speed."""

    __name__ = "fxpasses"

    def __init__(
        self,
        pipeline: Pipeline,
        budget: Budget | None,
        new_codes: list[CodeType],
        watch: Callable[..., None],
    ) -> None:
        self.journal = Journal()
        self._pipeline, self._budget = pipeline, budget
        self._new_codes, self._watch = new_codes, watch
        self._waiting: list[Call] = []
        self._saved_outputs: set[Any] = set()
        self._places = Places(lambda tensor: storage_of(tensor) in self._saved_outputs)

    def __call__(self, graph_module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        code = _torch.dynamo.compiling_code()
        if code is not None and not _torch.cache_entries(code):
            self._new_codes.append(code)
        self._watch(inputs)
        original = _torch.graphs.copy_graph_module(graph_module)
        recorder = Recorder(self._places.of(graph_module, inputs), is_for_inductor=True)
        with _torch.dynamo.with_own_errors(), meta_as_gpu(inputs):
            compilation = Compilation(self._pipeline, "inductor", {}, inputs, False, self._budget)
            self.journal.add(compile_and_record(compilation, graph_module, recorder)[1], recorder)
        saved, course = recorder.saved_outputs, recorder.course

        def run(*args: Any) -> Any:
            results = self._planned(original, course, args) if course else original.forward(*args)
            kept = (result for i, result in enumerate(results) if i in saved)
            self._saved_outputs.update(storage_of(t) for t in kept if type(t) is torch.Tensor)
            return results

        return run

    def _planned(self, graph_module: GraphModule, course: Course, args: Sequence[Any]) -> Any:
        assert self._budget is not None
        call = Call(course, args)
        if call.has_backward or self._waiting:
            self.journal.was_planned(Agenda([*self._waiting, call]), self._budget)
        if not call.has_backward:
            return graph_module.forward(*args)
        self._waiting.append(call)
        # The step may not fit without its budget, so this run saves nothing.
        results = checkpoint(graph_module.forward, *args, use_reentrant=False)
        # The passes may have added outputs to the course's graph, or moved them.
        pairs = zip(outputs(graph_module.graph), results, strict=True)
        made = {s: result for node, result in pairs if node for s in storages_of([node])}
        ports = ((port.index, s) for port in course.outputs for s in storages_of([port.node]))
        call.returned({index: made[storage] for index, storage in ports if storage in made})
        return results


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
