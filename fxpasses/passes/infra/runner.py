"""Checking a list of passes, running and observing one stage of it, and naming a failure."""

import functools
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from ...errors import FxPassesError
from ...graph.describe import source_of
from ...graph.segments import Segment
from ...liveness.segment_chain import SegmentChain
from ...planning.ownership import Halves
from ...runtime.budget.entry import OnPlan
from ...scoped import setting
from .base import Pass
from .cache_key import cache_key
from .context import STAGES, Context, Stage, current

PassLike = Pass | Callable[[GraphModule], PassResult | GraphModule | None] | str


class Observer:
    """Is told of each step, and changes no graph. The graph at hand is `context.root`."""

    def stage_starts(self, context: Context) -> None:
        pass

    def pass_ran(self, item: object, modified: bool, context: Context) -> None:
        pass

    def was_split(self, halves: Halves, context: Context) -> None:
        """Called with forward and backward as the compiler will get them."""

    def for_segments(self, equal: Sequence[Segment]) -> "Observer":
        """Who watches the later stages of the first of these, which stands for all."""
        return self

    def was_chained(self, segments: Sequence[Segment]) -> None:
        """Called when every segment has been compiled."""

    def listener_for(self, chain: SegmentChain) -> OnPlan | None:
        """Who is to hear of each plan that a budget makes for a step with this graph."""
        return None


class Pipeline:
    """A checked list of passes. Those in `defaults` may be given by name."""

    def __init__(self, passes: Iterable[PassLike], defaults: Iterable[Pass] = ()) -> None:
        if isinstance(passes, str) or not isinstance(passes, Iterable):
            raise FxPassesError(f"passes must be a list of passes or None, not {passes!r}")
        self.defaults = {name_of(item): item for item in defaults}
        self.passes = [self._checked(item) for item in passes]

    def cache_key(self) -> str | None:
        return cache_key(self.passes)

    def decompositions(self, table: Mapping[Any, Any]) -> dict[Any, Callable[..., Any]]:
        """`table` with the passes' rules, which fall back on it where they decline."""
        merged = dict(table)
        for item in self.passes:
            for op, rule in (item.decompositions() if isinstance(item, Pass) else {}).items():
                merged[op] = functools.partial(self._apply_rule, item, op, rule, merged.get(op))
        return merged

    def run(
        self, graph_module: GraphModule, context: Context, observer: Observer | None = None
    ) -> GraphModule:
        """Run the passes of the context's stage on a graph that the caller owns."""
        observer = observer or Observer()
        context.root = graph_module
        observer.stage_starts(context)
        for item in self.passes:
            if _stage(item) == context.stage:
                graph_module, modified = self._run_pass(item, graph_module, context)
                context.root = graph_module
                observer.pass_ran(item, modified, context)
        return graph_module

    def _checked(self, item: object) -> Callable[..., Any]:
        if isinstance(item, str) and item in self.defaults:
            return self.defaults[item]
        if isinstance(item, type):
            raise FxPassesError(f"passes holds the class {item.__name__}; write {item.__name__}()")
        if not callable(item):
            raise FxPassesError(
                f"unknown pass {item!r}; a pass is an fxpasses.Pass, a callable that takes a "
                f"GraphModule, or one of the names {', '.join(self.defaults)}"
            )
        if _stage(item) not in STAGES:
            raise FxPassesError(
                f"{name_of(item)} has the unknown stage {_stage(item)!r}; use {', '.join(STAGES)}"
            )
        return item

    def _run_pass(self, item: Any, graph_module: GraphModule, context: Context) -> PassResult:
        try:
            with setting(current, context):
                result = item(graph_module)
        except FxPassesError:
            raise
        except Exception as error:
            raise self._failure(item, _at_node(error), error) from error
        if isinstance(item, Pass) and type(item).__call__ is Pass.__call__:
            return result
        if result is None or isinstance(result, GraphModule):
            result = PassResult(graph_module if result is None else result, True)
        if not isinstance(result, PassResult):
            raise FxPassesError(
                f"{name_of(item)} returned {type(result).__name__}; a pass returns a PassResult, "
                "a GraphModule, or None if it worked in place"
            )
        result.graph_module.recompile()
        return result

    def _apply_rule(
        self, item: Any, op: Any, rule: Any, fallback: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        try:
            result = rule(*args, **kwargs)
        except Exception as error:
            # PyTorch raises RuntimeError for the user's own mistakes, and to steer tracing.
            if isinstance(error, FxPassesError | RuntimeError):
                raise
            raise self._failure(item, f" at {op}", error) from error
        return fallback(*args, **kwargs) if result is NotImplemented and fallback else result

    def _failure(self, item: object, place: str, error: Exception) -> FxPassesError:
        name = name_of(item)
        advice = "leave it out of passes="
        if name in self.defaults:
            others = f'[p for p in fxpasses.default_passes() if type(p).__name__ != "{name}"]'
            advice = f"backend=fxpasses.Backend(passes={others})"
        # Dynamo drops the chain of causes.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        line = f"{Path(frame.filename).name}:{frame.lineno}"
        cause = f"{type(error).__name__}: {error} (raised at {line})"
        return FxPassesError(f"{name} failed{place}: {cause}\nTo run without it: {advice}")


def name_of(item: object) -> str:
    return type(item).__name__ if isinstance(item, Pass) else getattr(item, "__name__", repr(item))


def _stage(item: object) -> Stage:
    return item.stage if isinstance(item, Pass) else "traced"


def _at_node(error: Exception) -> str:
    """The node that the failing pass was working on, from the innermost frame that has one."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    nodes = (frame.f_locals.get("node") for frame in reversed(frames))
    node = next((node for node in nodes if isinstance(node, Node)), None)
    if node is None:
        return ""
    return f" at node {node.name}" + (f" ({source})" if (source := source_of(node)) else "")
