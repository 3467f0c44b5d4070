"""The base classes of passes."""

import dataclasses
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from .. import _torch
from ..errors import FxPassesError
from ..graph.nodes import graph_modules
from ..graph.source import module_of, source_of
from .context import Context, JointContext, SplitContext, Stage, TracedContext, current, running_in
from .remark import Remark

StageContext = TypeVar("StageContext", bound=Context)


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

    def remark(self, node: Node | None, reason: str, *, applied: bool = True) -> None:
        """Tell the report that `node` was rewritten, or why it was not."""
        current.get().remarks.append(remark_on(self, node, reason, applied))

    def __call__(self, graph_module: GraphModule) -> PassResult:
        if not isinstance(graph_module, GraphModule):
            raise FxPassesError(
                f"{type(self).__name__} takes a torch.fx.GraphModule, not "
                f"{type(graph_module).__name__}; fxpasses.apply takes an ExportedProgram too"
            )
        context = current.get(None) or Context()
        if graph_module is not context.root:
            graph_module = _torch.graphs.copy_graph_module(graph_module)
            context = dataclasses.replace(context, root=graph_module)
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


class StagePass(Pass, Generic[StageContext]):
    """A pass of this package. It says when it `applies`, and is handed its stage's context."""

    context_type: type[StageContext]

    def applies(self, graph_module: GraphModule, context: StageContext) -> bool:
        return True

    def run(self, graph_module: GraphModule, context: StageContext) -> bool:
        """Change the graph in place, and return whether it changed."""
        raise NotImplementedError

    def rewrite(self, graph_module: GraphModule) -> bool:
        context = current.get(None) or Context(root=graph_module)
        if not isinstance(context, self.context_type):  # It was called alone, or by another pass.
            context = self.context_type(context.compiler, context.root, context.remarks)
        return self.applies(graph_module, context) and self.run(graph_module, context)

    def remark(
        self,
        node: Node | None,
        reason: str,
        *,
        applied: bool = True,
        source: str = "",
        about: Node | None = None,
    ) -> None:
        """`source` overrides the node's line. `about` is the saved tensor that is affected."""
        remark = remark_on(self, node, reason, applied)
        name = about.name if about else remark.node
        remark = dataclasses.replace(remark, source=source or remark.source, node=name)
        current.get().remarks.append(remark)


class TracedPass(StagePass[TracedContext]):
    """Runs on Dynamo's graph, which is not functional."""

    stage: Stage = "traced"
    context_type = TracedContext


class JointPass(StagePass[JointContext]):
    """Runs on forward and backward together, in ATen and without writes."""

    stage: Stage = "joint"
    context_type = JointContext


class SplitPass(StagePass[SplitContext]):
    """Runs on forward, and then on backward. An inference graph is one half alone."""

    stage: Stage = "split"
    context_type = SplitContext


def is_builtin(item: object) -> bool:
    return type(item).__module__.startswith("fxpasses.")


def remark_on(item: Pass, node: Node | None, reason: str, applied: bool = True) -> Remark:
    place = ("", "", "") if node is None else (source_of(node), module_of(node), node.name)
    return Remark(type(item).__name__, applied, reason, *place)
