"""The base class of passes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from ... import _torch
from ...errors import FxPassesError
from ...graph.describe import module_of, source_of
from ...graph.nodes import graph_modules
from ...scoped import setting
from .context import Context, Remark, Stage, current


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
        return repr(sorted(vars(self).items())) if is_builtin(self) else None

    def decompositions(self) -> dict[Any, Callable[..., Any]]:
        """Rules to apply while AOTAutograd traces, by operator."""
        return {}

    def remark(
        self,
        node: Node | None,
        reason: str,
        *,
        applied: bool = True,
        source: str = "",
        about: Node | None = None,
    ) -> None:
        """Tell the report that `node` was rewritten, or why it was not.

        `source` overrides the node's line. `about` is the saved tensor that is affected.
        """
        source, module = (source or source_of(node), module_of(node)) if node else (source, "")
        name = getattr(about or node, "name", "")
        remark = Remark(type(self).__name__, applied, reason, source, module, name)
        current.get(Context()).remarks.append(remark)

    def __call__(self, graph_module: GraphModule) -> PassResult:
        if not isinstance(graph_module, GraphModule):
            raise FxPassesError(
                f"{type(self).__name__} takes a torch.fx.GraphModule, not "
                f"{type(graph_module).__name__}; fxpasses.apply takes an ExportedProgram too"
            )
        context = current.get(None) or Context()
        if graph_module is not context.root:
            graph_module = _torch.graphs.copy_graph_module(graph_module)
            context = replace(context, root=graph_module)
        modified = False
        with setting(current, context):
            for module in list(graph_modules(graph_module)):
                if self.rewrite(module):
                    module.graph.lint()
                    module.recompile()
                    modified = True
        return PassResult(graph_module, modified)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def is_builtin(item: object) -> bool:
    return type(item).__module__.startswith("fxpasses.")
