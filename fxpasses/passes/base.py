"""The base class of passes, and what a running pass may know."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from .. import _torch
from ..analysis.nodes import graph_modules
from ..analysis.source import module_of, source_of
from ..errors import FxPassesError
from ..report import Remark

Stage = Literal["traced", "joint", "split"]
STAGES: tuple[Stage, ...] = ("traced", "joint", "split")


@dataclass
class Context:
    """Where the graph came from and what becomes of it."""

    # "eager" and "inductor" are the backend's compilers; "unknown" is functorch's `fw_compiler`.
    # With None the graph goes back to the user, whose inputs may have any strides.
    compiler: Literal["eager", "inductor", "unknown"] | None = None
    # How many of the outermost joint graph's outputs are forward's. None means all.
    num_forward_outputs: int | None = None
    root: GraphModule | None = None
    remarks: list[Remark] = field(default_factory=list)


_context: contextvars.ContextVar[Context] = contextvars.ContextVar("fxpasses_context")


def current_context() -> Context:
    return _context.get()


@contextlib.contextmanager
def running_in(context: Context) -> Iterator[None]:
    token = _context.set(context)
    try:
        yield
    finally:
        _context.reset(token)


class Pass:
    """A rewrite of FX graphs. Subclass it, set `stage` and write `rewrite`."""

    stage: Stage = "traced"

    def rewrite(self, graph_module: GraphModule) -> bool:
        """Change one graph in place, and return whether it changed.

        It is called on a copy of the caller's graph, and then on each graph nested in it.
        """
        raise FxPassesError(f"{type(self).__name__} must define rewrite(graph_module)")

    def cache_key(self) -> str | None:
        """Text that changes whenever the pass's result could. None turns caching off."""
        # The pipeline hashes this package's source, but cannot see a subclass's.
        is_ours = type(self).__module__.startswith(f"{__package__}.")
        return repr(sorted(vars(self).items())) if is_ours else None

    def decompositions(self) -> dict[Any, Callable[..., Any]]:
        """Rules to apply while AOTAutograd traces, by operator."""
        return {}

    def remark(self, node: Node | None, reason: str, *, applied: bool = True) -> None:
        """Tell the report that `node` was rewritten, or why it was not."""
        self._remark_at(source_of(node) if node else "", node, reason, applied)

    def _remark_at(self, source: str, node: Node | None, reason: str, applied: bool) -> None:
        module, name = (module_of(node), node.name) if node else ("", "")
        remark = Remark(type(self).__name__, applied, reason, source, module, name)
        current_context().remarks.append(remark)

    def __call__(self, graph_module: GraphModule) -> PassResult:
        if not isinstance(graph_module, GraphModule):
            raise FxPassesError(
                f"{type(self).__name__} takes a torch.fx.GraphModule, not "
                f"{type(graph_module).__name__}; fxpasses.apply takes an ExportedProgram too"
            )
        context = _context.get(None) or Context()
        if graph_module is not context.root:
            graph_module = _torch.copy_graph_module(graph_module)
            context = Context(context.compiler, None, graph_module, context.remarks)
        modified = False
        with running_in(context):
            for module in list(graph_modules(graph_module)):
                if self.rewrite(module):
                    module.graph.lint()
                    module.recompile()
                    modified = True
        return PassResult(graph_module, modified)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"
