"""The base class of passes, and what a running pass may know."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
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
    # These three describe the outermost graph of the joint stage.
    num_forward_outputs: int | None = None  # None means all.
    weight_indices: Collection[int] = ()  # The inputs that outlive the step.
    promised_outputs: Sequence[torch.Tensor | None] = ()  # Dynamo's example for each output.
    has_own_partitioner: bool = False
    # While the split stage runs on a forward graph: its other half.
    backward: GraphModule | None = None
    # What a pass on the traced graph wants done to that graph's compiled form.
    wrappers: list[Callable[..., Any]] = field(default_factory=list)
    root: GraphModule | None = None
    remarks: list[Remark] = field(default_factory=list)
    changed_by: list[str] = field(default_factory=list)  # The names of passes.

    def weights(self, graph_module: GraphModule) -> list[Node]:
        """The graph's parameters and buffers."""
        if graph_module is not self.root:
            return []
        inputs = graph_module.graph.find_nodes(op="placeholder")
        return [inputs[index] for index in self.weight_indices if index < len(inputs)]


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
        self._remark(node, reason, applied=applied)

    def _remark(
        self,
        node: Node | None,
        reason: str,
        *,
        applied: bool = True,
        source: str = "",
        about: Node | None = None,
    ) -> None:
        """`source` overrides the node's line. `about` is the saved tensor that is affected."""
        module = name = ""
        if node is not None:
            source, module, name = source or source_of(node), module_of(node), (about or node).name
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
