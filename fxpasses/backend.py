"""The `torch.compile` backend."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch.fx import GraphModule

from . import _torch
from .analysis.saved import is_unsaved_activation
from .aot import Hooks
from .compiling import compile_graph, inductor_settings
from .deferred_views import defer_copied_input_views, eager_for_linked_inputs
from .errors import FxPassesError
from .passes import ContiguousBeforeView
from .pipeline import PassLike, Pipeline
from .report import GraphReport, Report
from .report_cache import StoredReport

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
        if compiler not in COMPILERS:
            raise FxPassesError(f"unknown compiler {compiler!r}; use {' or '.join(COMPILERS)}")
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
        record = GraphReport(_label()) if self._records else None
        hooks = Hooks(
            self._pipeline, self._compiler, record, partitioner, self._activations(inputs)
        )
        original = _torch.copy_graph_module(graph_module) if record else None
        graph_module = hooks.traced(graph_module)
        build = functools.partial(compile_graph, inputs=inputs, settings=settings, key=key)
        stored = None
        if original and key is not None and self._generates_code:
            stored = StoredReport(original, settings, key, hooks.activation_inputs)
        hooks.measures_stock = record is not None and not record.snapshots
        compiled = build(graph_module, hooks=hooks, generate_code=self._generates_code)
        if record and original:
            found = stored.load() if stored and not hooks.ran_joint_stage else None
            if found is None:
                _complete(
                    hooks, graph_module, original, functools.partial(build, generate_code=False)
                )
            if found is None and stored:
                stored.store(record)
            self._graphs.append(dataclasses.replace(found or record, label=record.label))
        compiled = eager_for_linked_inputs(graph_module, compiled)
        return functools.reduce(lambda inner, wrap: wrap(inner), reversed(hooks.wrappers), compiled)

    def _activations(self, inputs: Sequence[Any]) -> list[int]:
        """Which inputs an earlier graph computed. The first graph's are the model's own."""
        code = _torch.compiling_code()
        self._entry_code = self._entry_code or code
        if not self._records or code is self._entry_code:
            return []
        return [index for index, value in enumerate(inputs) if is_unsaved_activation(value)]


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


def mends_views(backend: object) -> bool:
    passes = backend._pipeline.passes if isinstance(backend, Backend) else ()
    return any(isinstance(item, ContiguousBeforeView) for item in passes)


def _complete(
    hooks: Hooks, rewritten: GraphModule, original: GraphModule, trace: Callable[..., Any]
) -> None:
    """Trace again for what the record lacks."""
    if not hooks.ran_joint_stage:
        trace(rewritten, hooks=hooks)
    if hooks.record and not hooks.measures_stock:
        # A pass changed the traced graph, so the joint graph was already not stock's.
        stock = GraphReport("stock")
        views = [item for item in hooks.pipeline.passes if isinstance(item, ContiguousBeforeView)]
        trace(
            original,
            hooks=dataclasses.replace(
                hooks, pipeline=Pipeline(views), record=stock, promised_outputs=()
            ),
        )
        hooks.record.saved_before = stock.saved_after


def _label() -> str:
    code = _torch.compiling_code()
    if code is None:
        return "graph"
    name = code.co_name.replace("torch_dynamo_resume_in_", "").replace("_at_", " from line ")
    kind = "" if torch.is_grad_enabled() else ", no gradients"
    return f"{name} in {Path(code.co_filename).name}{kind}"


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
