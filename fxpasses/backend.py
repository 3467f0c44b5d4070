"""The `torch.compile` backend."""

import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch.fx import GraphModule

from . import _torch
from .analysis.nodes import tensor_of
from .analysis.saved import storage_of
from .aot import Hooks
from .collector import collecting_rarely
from .compiling import compile_graph, inductor_settings
from .deferred_views import defer_copied_input_views, eager_for_linked_inputs
from .errors import FxPassesError
from .passes import ContiguousBeforeView
from .pipeline import PassLike, Pipeline
from .recording import Recorder
from .report import GraphReport, Report
from .report_cache import StoredReport
from .retracing import finished_record

COMPILERS = ("inductor", "eager")

log = logging.getLogger("fxpasses")


class Backend:
    """Runs `passes` on each graph and hands the result to `compiler`.

    `compiler="eager"` makes the same graphs and runs them without generating code.
    """

    __name__ = "fxpasses"

    def __init__(
        self, passes: Iterable[PassLike] | None = None, compiler: str = "inductor"
    ) -> None:
        check_compiler(compiler)
        self._pipeline = Pipeline(passes)
        self._compiler: Any = compiler
        self._generates_code = compiler == "inductor"
        self._records = True
        self._entry_code: CodeType | None = None
        self._settings: dict[str, Any] | None = None
        self._graphs: list[GraphReport] = []

    @property
    def report(self) -> Report:
        """Every graph compiled so far."""
        return Report(list(self._graphs))

    @collecting_rarely()
    def __call__(
        self,
        graph_module: GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        try:
            self._settings = inductor_settings(mode, options)
            finish = defer_copied_input_views(graph_module)
            return finish(self._compile(graph_module, example_inputs, self._settings))
        except FxPassesError as error:
            raise _torch.passing_through_dynamo(error) from error.__cause__

    def reset(self) -> None:
        """Release CUDA graphs, as stock Inductor does. `torch.compiler.reset` calls this."""
        if self._settings is not None:
            _torch.InductorOptions(None, self._settings, None).reset()

    def _compile(
        self, graph_module: GraphModule, inputs: Sequence[Any], settings: dict[str, Any]
    ) -> Callable[..., Any]:
        if self._compiler == "eager":
            # Only generated code can replay Inductor's random numbers from a seed.
            settings = settings | {"fallback_random": True}
        partitioner = settings.get(
            "custom_partitioner_fn", _torch.inductor_config.custom_partitioner_fn
        )
        key = _joined_key(self._pipeline.cache_key(), partitioner)
        hooks = Hooks(self._pipeline, self._compiler, partitioner=partitioner)
        build = functools.partial(compile_graph, inputs=inputs, settings=settings, key=key)
        if not self._records:
            return self._build(graph_module, hooks, build)[0]
        hooks.recorder = Recorder(self._activations(inputs), self._compiler == "inductor")
        stored = None
        if key is not None and self._generates_code:
            stored = StoredReport(graph_module, settings, key, hooks.recorder.activations)
        original = _torch.copy_graph_module(graph_module)
        compiled, rewritten = self._build(graph_module, hooks, build)
        self._graphs.append(finished_record(hooks, original, rewritten, build, stored))
        return compiled

    def _build(
        self, graph_module: GraphModule, hooks: Hooks, build: Callable[..., Any]
    ) -> tuple[Callable[..., Any], GraphModule]:
        """What is to run in place of the graph, and the graph after the traced stage."""
        graph_module = hooks.traced(graph_module)
        compiled = build(graph_module, hooks=hooks, generate_code=self._generates_code)
        compiled = eager_for_linked_inputs(graph_module, compiled)
        for wrap in reversed(hooks.wrappers):
            compiled = wrap(compiled)
        return compiled, graph_module

    def _activations(self, inputs: Sequence[Any]) -> list[int]:
        """Which inputs an earlier graph computed. The first graph's are the model's own."""
        code = _torch.compiling_code()
        self._entry_code = self._entry_code or code
        if code is self._entry_code:
            return []
        return [
            index
            for index, value in enumerate(inputs)
            if tensor_of(value) is not None
            and value.grad_fn is not None
            # A subclass may have no storage to compare.
            and not (type(value) is torch.Tensor and self._is_saved_by_its_maker(value))
        ]

    def _is_saved_by_its_maker(self, tensor: torch.Tensor) -> bool:
        kept = [t for t in _torch.saved_by(tensor.grad_fn) if type(t) is torch.Tensor]
        return storage_of(tensor) in map(storage_of, kept)


class _DefaultBackend(Backend):
    """What the name "fxpasses" stands for. Nobody can read its report, so it logs instead."""

    def _compile(
        self, graph_module: GraphModule, inputs: Sequence[Any], settings: dict[str, Any]
    ) -> Callable[..., Any]:
        self._records = log.isEnabledFor(logging.INFO)
        compiled = super()._compile(graph_module, inputs, settings)
        if self._records:
            log.info("%s", Report([self._graphs.pop()]))
        return compiled


def check_compiler(compiler: object) -> None:
    if compiler not in COMPILERS:
        raise FxPassesError(f"unknown compiler {compiler!r}; use {' or '.join(COMPILERS)}")


def mends_views(backend: object) -> bool:
    passes = backend._pipeline.passes if isinstance(backend, Backend) else ()
    return any(isinstance(item, ContiguousBeforeView) for item in passes)


def _joined_key(key: str | None, partitioner: Any) -> str | None:
    if partitioner is None or key is None:
        return key
    if not isinstance(partitioner, _torch.CustomPartitionerFn):
        raise FxPassesError(
            f"custom_partitioner_fn must be a CustomPartitionerFn, not {partitioner!r}"
        )
    theirs = partitioner.uuid()
    return None if theirs is None else f"{key} {theirs!r}"


default_backend = _DefaultBackend()
