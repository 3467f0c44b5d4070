"""The order of the passes, their stages and their cache key."""

import functools
import hashlib
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from .analysis.listing import listing
from .analysis.source import source_of
from .errors import FxPassesError
from .passes import ContiguousBeforeView, Pass, default_passes
from .passes.base import STAGES, Context, Stage, running_in
from .passes.contiguous_before_view.tracing import is_traced_copy
from .report import Snapshot

PassLike = Pass | Callable[[GraphModule], PassResult | GraphModule | None] | str


class Pipeline:
    """A checked list of passes."""

    def __init__(self, passes: Iterable[PassLike] | None) -> None:
        if passes is None:
            passes = default_passes()
        if isinstance(passes, str) or not isinstance(passes, Iterable):
            raise FxPassesError(f"passes must be a list of passes or None, not {passes!r}")
        self.passes = [_checked(item) for item in passes]

    def cache_key(self) -> str | None:
        """A digest of all that decides the result, or None if some pass has no key."""
        digest = hashlib.sha256(_source_digest())
        for item in self.passes:
            key = item.cache_key() if isinstance(item, Pass) else None
            if key is None:
                return None
            kind = type(item)
            digest.update(repr((kind.__module__, kind.__qualname__, _stage(item), key)).encode())
        return digest.hexdigest()

    def decompositions(self, table: Mapping[Any, Any]) -> dict[Any, Callable[..., Any]]:
        """`table` with the passes' rules, which fall back on it where they decline."""
        merged = dict(table)
        for item in self.passes:
            for op, rule in (item.decompositions() if isinstance(item, Pass) else {}).items():
                merged[op] = functools.partial(_apply_rule, item, op, rule, merged.get(op))
        return merged

    def run(
        self,
        stage: Stage,
        graph_module: GraphModule,
        context: Context,
        snapshots: list[Snapshot] | None = None,
    ) -> GraphModule:
        """Run one stage's passes on a graph that the caller owns."""
        # The copies made while tracing count as the work of the pass that supplied the rule.
        hide: Callable[[Node], bool] = is_traced_copy
        before = None
        for item in self.passes:
            if _stage(item) != stage:
                continue
            if snapshots is not None and before is None:
                before = _listing(graph_module, context, hide)
            context.root = graph_module
            graph_module, modified = _run_pass(item, graph_module, context)
            context.changed_by += [name_of(item)] if modified else []
            if isinstance(item, ContiguousBeforeView):
                hide = _nothing
            if snapshots is not None and before is not None and modified:
                after = _listing(graph_module, context, hide)
                if after != before:
                    snapshots.append(Snapshot(name_of(item), stage, before, after))
                before = after
        return graph_module


def name_of(item: object) -> str:
    return type(item).__name__ if isinstance(item, Pass) else getattr(item, "__name__", repr(item))


def _listing(graph_module: GraphModule, context: Context, hide: Callable[[Node], bool]) -> str:
    """A pass on a forward graph may change its other half too."""
    halves = [graph_module] if context.backward is None else [graph_module, context.backward]
    return "\n# backward\n".join(listing(half, hide) for half in halves)


def _nothing(node: Node) -> bool:
    return False


def _stage(item: object) -> Stage:
    return item.stage if isinstance(item, Pass) else "traced"


def _apply_rule(item: Any, op: Any, rule: Any, fallback: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        result = rule(*args, **kwargs)
    except Exception as error:
        # PyTorch raises RuntimeError for what the user's program gets wrong, and steers tracing.
        if isinstance(error, FxPassesError | RuntimeError):
            raise
        raise _failure(item, f" at {op}", error) from error
    return fallback(*args, **kwargs) if result is NotImplemented and fallback else result


def _checked(item: object) -> Callable[..., Any]:
    builtin = {name_of(each): each for each in default_passes()}
    if isinstance(item, str) and item in builtin:
        return builtin[item]
    if isinstance(item, type):
        raise FxPassesError(f"passes holds the class {item.__name__}; write {item.__name__}()")
    if not callable(item):
        raise FxPassesError(
            f"unknown pass {item!r}; a pass is an fxpasses.Pass, a callable that takes a "
            f"GraphModule, or one of the names {', '.join(builtin)}"
        )
    if _stage(item) not in STAGES:
        raise FxPassesError(
            f"{name_of(item)} has the unknown stage {_stage(item)!r}; use {', '.join(STAGES)}"
        )
    return item


def _run_pass(item: Any, graph_module: GraphModule, context: Context) -> PassResult:
    try:
        with running_in(context):
            result = item(graph_module)
    except FxPassesError:
        raise
    except Exception as error:
        raise _failure(item, _at_node(error), error) from error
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


def _failure(item: object, place: str, error: Exception) -> FxPassesError:
    name = name_of(item)
    advice = "leave it out of passes="
    if name in map(name_of, default_passes()):
        others = f'[p for p in fxpasses.default_passes() if type(p).__name__ != "{name}"]'
        advice = f"backend=fxpasses.Backend(passes={others})"
    # Dynamo drops the chain of causes.
    frame = traceback.extract_tb(error.__traceback__)[-1]
    cause = (
        f"{type(error).__name__}: {error} (raised at {Path(frame.filename).name}:{frame.lineno})"
    )
    return FxPassesError(f"{name} failed{place}: {cause}\nTo run without it: {advice}")


def _at_node(error: Exception) -> str:
    """The node that the failing pass was working on, from the innermost frame that has one."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    nodes = (frame.f_locals.get("node") for frame in reversed(frames))
    node = next((node for node in nodes if isinstance(node, Node)), None)
    if node is None:
        return ""
    return f" at node {node.name}" + (f" ({source})" if (source := source_of(node)) else "")


@functools.cache
def _source_digest() -> bytes:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()
