"""The `torch.compile` backend. A graph goes from here to `compilation`, and through `stages`."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule

from .. import _torch, config
from ..graph.segments import steps_of
from ..ops.heads import find_heads
from ..passes import pipeline_of
from ..passes.infra import Observer, PassLike
from ..planning.budget import Budgets, parse_budgets
from ..progress import progress
from ..report.recording.journal import Journal
from ..report.report import Report
from ..runtime.budget.eager_code import around_compiled_call, is_on_routed_rows
from ..scoped import collecting_rarely
from .compilation import Compilation, for_any_length
from .options import budgets_among, check_budget_can_hold, check_compiler, inductor_settings
from .reporting import compile_and_record

log = logging.getLogger("fxpasses")


class Backend:
    """Runs `passes` on each graph and hands the result to `compiler`.

    `compiler="eager"` makes the same graphs and runs them without generating code.
    `memory_budget` bounds what a step allocates: bytes, a size such as `"8GB"`, `"min"`, or
    `"auto"`. `host_budget` takes the same, and bounds the pinned memory that a step may offload to.
    """

    __name__ = "fxpasses"

    def __init__(
        self,
        passes: Iterable[PassLike] | None = None,
        compiler: str = "inductor",
        *,
        memory_budget: float | str | None = None,
        host_budget: float | str | None = None,
    ) -> None:
        check_compiler(compiler)
        parse_budgets(memory_budget, host_budget)
        self._budgets = memory_budget, host_budget
        self._pipeline = pipeline_of(passes)
        self._compiler: Any = compiler
        self._settings: dict[str, Any] | None = None
        self._journal = Journal()
        self._log_level: int | None = None  # Of the reports, if nobody can read `report`.
        _torch.dynamo.ask_backends_for_call_contexts()

    @property
    def report(self) -> Report:
        """Every graph compiled so far, and what a budget made of the latest step."""
        return Report(self._journal.graphs())

    @collecting_rarely()
    def __call__(
        self,
        graph_module: GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        with _torch.dynamo.with_own_errors(), self._compiling(graph_module):
            given, options = budgets_among(options, self._budgets)
            budget, host_budget = parse_budgets(*given)
            self._settings = inductor_settings(mode, options)
            check_budget_can_hold(budget, self._settings)
            if budget is not None and _is_an_expert(graph_module, example_inputs):
                _torch.dynamo.skip_frame("its rows change with each routing")
            is_inductor = self._compiler == "inductor"
            compilation = Compilation(
                self._pipeline, self._compiler, self._settings, example_inputs, is_inductor, budget
            )
            compilation.host_budget = host_budget
            if self._log_level and not log.isEnabledFor(self._log_level):
                return replace(compilation, is_recorded=False).run(graph_module, Observer())
            recorder = self._journal.recorder_for(graph_module, example_inputs, is_inductor)
            compiled, record = compile_and_record(compilation, graph_module, recorder)
        if self._log_level:
            log.log(self._log_level, "%s", Report([record]))
        else:
            self._journal.add(record, recorder)
        return compiled

    def _compiling(self, graph_module: GraphModule) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def fxpasses_call_context(self, options: Mapping[str, Any] | None) -> Callable[[], Any] | None:
        """What Dynamo is to enter around each compiled call, if these options have a budget."""
        given, _ = budgets_among(options, self._budgets)
        if all(each is None for each in given):
            return None
        # A bad budget is to raise at the call, as other bad options do.
        return lambda: around_compiled_call(parse_budgets(*given).memory)

    def reset(self) -> None:
        """Release CUDA graphs, as stock Inductor does. `torch.compiler.reset` calls this."""
        if self._settings is not None:
            _torch.InductorOptions(None, self._settings, None).reset()


def _is_an_expert(graph_module: GraphModule, inputs: Sequence[Any]) -> bool:
    """As eager code it compiles for no size, and is recomputed with the loop that calls it."""
    steps = steps_of(graph_module.graph)
    is_small = len(steps) <= config.MOST_STEPS_OF_AN_EXPERT
    return is_small and is_on_routed_rows(inputs) and not find_heads(steps)


class TrainingBackend(Backend):
    """For `prepare`, whose graphs serve every length that an epoch may bring."""

    def __init__(self, compiler: str, budgets: Budgets) -> None:
        memory, host = (f"{each}B" if isinstance(each, int) else each for each in budgets)
        super().__init__(None, compiler, memory_budget=memory, host_budget=host)
        self._log_level = logging.DEBUG  # Training scripts log at INFO, and a report takes time.

    @contextlib.contextmanager
    def _compiling(self, graph_module: GraphModule) -> Iterator[None]:
        with for_any_length(graph_module), progress("fxpasses is compiling the training step"):
            yield


def __getattr__(name: str) -> Backend:
    """What the name "fxpasses" stands for. It is made late, since that imports Dynamo."""
    if name != "default_backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    backend = globals()[name] = Backend()
    backend._log_level = logging.INFO
    return backend
