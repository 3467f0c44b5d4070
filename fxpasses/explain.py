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
from .backend.reporting import compile_and_record
from .errors import FxPassesError
from .exported import rewrite
from .graph.nodes import outputs
from .graph.storage import storage_of, storages_of
from .liveness.calls import Call
from .liveness.segment_chain import SegmentChain
from .liveness.step_model import Assumptions, StepModel
from .passes import pipeline_of
from .passes.infra import PassLike, Pipeline
from .plan import NO_HOST
from .planning.budget import Budgets, parse_budgets
from .planning.solver import lowest, within
from .report.data import GraphReport
from .report.recording.journal import Journal
from .report.report import Report
from .runtime.budget.auto import AutoBudget
from .runtime.meta_device import meta_as_gpu
from .runtime.offload.pool import PinnedPool, pool_for
from .runtime.rollback import rolled_back
from .scoped import collecting_rarely


def explain(
    model_or_program: Callable[..., Any] | ExportedProgram,
    args: tuple[Any, ...] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    passes: Iterable[PassLike] | None = None,
    dynamic: bool | None = None,
    memory_budget: float | str | None = None,
    host_budget: float | str | None = None,
) -> Report:
    """Report what the passes do, and what is saved for backward before and after them.

    A model or function is traced as the backend would, and runs forward once on `args`.
    For an `ExportedProgram` or a `GraphModule` the report is that of `apply`; with `args`, the
    graphs of compiling the result follow.

    With a `memory_budget` it also tells whether a step fits, what is recomputed for that, and what
    other budgets would cost in time. With a `host_budget` it tells what is offloaded. A model on
    the meta device is sized as if it were on a GPU.
    """
    _check_arguments(model_or_program, args, kwargs)
    pipeline, budgets = pipeline_of(passes), parse_budgets(memory_budget, host_budget)
    if budgets.memory is not None and args is None and kwargs is None:
        raise FxPassesError("a memory_budget needs example inputs, which give the step's sizes")
    model: Any = model_or_program
    graphs = []
    if isinstance(model_or_program, ExportedProgram | GraphModule):
        kind = "ExportedProgram" if isinstance(model, ExportedProgram) else "GraphModule"
        graphs.append(GraphReport(f"apply on the {kind}"))
        model = rewrite(model, pipeline, graphs[0])
        if args is None and kwargs is None:
            return Report(graphs)
        model = model.module() if isinstance(model, ExportedProgram) else model
    with collecting_rarely(), rolled_back(model, args, kwargs) as watch:
        backend = _Tracer(pipeline, budgets, watch)
        with _torch.dynamo.scratch_dynamo(backend.new_codes) as isolation:
            plain = _torch.state.uncompiled(model)
            traced = torch.compile(plain, backend=backend, dynamic=dynamic, **isolation)
            traced(*args or (), **kwargs or {})
    return Report(graphs + backend.graphs())


class _Tracer:
    """A backend that makes the graphs which Inductor would get, but runs Dynamo's, for speed."""

    __name__ = "fxpasses"

    def __init__(self, pipeline: Pipeline, budgets: Budgets, watch: Callable[..., Any]) -> None:
        self._pipeline, self._watch = pipeline, watch
        self._budget, self._host_budget = budgets
        self._pool: PinnedPool | None = None
        self.new_codes: list[CodeType] = []
        self._step: StepModel | None = None
        self._waiting: list[Call] = []
        self._saved_outputs: set[Any] = set()
        self._journal = Journal(lambda tensor: storage_of(tensor) in self._saved_outputs)

    def __call__(self, graph_module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        code = _torch.dynamo.compiling_code()
        if code is not None and not _torch.cache_entries(code):
            self.new_codes.append(code)
        self._watch(inputs)
        original = _torch.graphs.copy_graph_module(graph_module)
        recorder = self._journal.recorder_for(graph_module, inputs, is_inductor=True)
        with _torch.dynamo.with_own_errors(), meta_as_gpu(inputs):
            compilation = Compilation(self._pipeline, "inductor", {}, inputs, False, self._budget)
            compilation.host_budget = self._host_budget
            self._journal.add(compile_and_record(compilation, graph_module, recorder)[1], recorder)
        saved, chain = recorder.saved_outputs, recorder.chain

        def run(*args: Any) -> Any:
            results = self._planned(original, chain, args) if chain else original.forward(*args)
            kept = (result for i, result in enumerate(results) if i in saved)
            self._saved_outputs.update(storage_of(t) for t in kept if type(t) is torch.Tensor)
            return results

        return run

    def graphs(self) -> list[GraphReport]:
        if self._step is not None and self._budget is not None:
            budget = self._budget
            if budget == "auto":
                (auto := AutoBudget(self._step.calls[0].chain.device)).measure()
                budget, _ = auto.limits(self._step)
            costs, host = self._step.costs, self._step.assumptions.host
            self._step.adopt(within(costs, budget, host=host) or lowest(costs, host=host))
            self._journal.was_planned(self._step, budget)
        return self._journal.graphs()

    def _planned(self, graph_module: GraphModule, chain: SegmentChain, args: Sequence[Any]) -> Any:
        pool = pool_for(self._host_budget, chain.device)
        call, self._pool = Call(chain, args, pool.bus if pool else None), pool or self._pool
        if call.has_backward or self._waiting:
            host = self._pool.host() if self._pool else NO_HOST
            self._step = StepModel([*self._waiting, call], Assumptions(host=host))
        if not call.has_backward:
            return graph_module.forward(*args)
        self._waiting.append(call)
        # The step may not fit without its budget, so this run saves nothing.
        results = checkpoint(graph_module.forward, *args, use_reentrant=False)
        # The passes may have added outputs to the chain's graph, or moved them.
        pairs = zip(outputs(graph_module.graph), results, strict=True)
        made = {s: result for node, result in pairs if node for s in storages_of([node])}
        ports = ((i, s) for i, port in chain.outputs.items() for s in storages_of([port.node]))
        call.returned({index: made[storage] for index, storage in ports if storage in made})
        return results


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
