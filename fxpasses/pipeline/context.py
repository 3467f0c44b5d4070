"""What a pass may know at each stage: where the graph came from, and what becomes of it."""

import contextlib
import contextvars
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch.fx import GraphModule, Node

from ..graph.halves import inputs_at, outputs_at
from ..graph.segments import Boundary
from ..memory.levels import Menu
from ..memory.ownership import Ownership
from ..memory.plan import Joint
from ..memory.stock import Stock
from .remark import Remark

Stage = Literal["traced", "joint", "split"]
# "eager" and "inductor" are the backend's compilers; "unknown" is functorch's `fw_compiler`.
Compiler = Literal["eager", "inductor", "unknown"]

# The lowest peak that a budget could reach with these cuts. It traces a copy of the graph.
LeastPeak = Callable[[GraphModule, Sequence[int]], int]


@dataclass
class Context:
    stage: ClassVar[Stage]

    # With None the graph goes back to the user, whose inputs may have any strides.
    compiler: Compiler | None = None
    root: GraphModule | None = None  # The outermost graph, which the other fields describe.
    remarks: list[Remark] = field(default_factory=list)


@dataclass
class TracedContext(Context):
    stage = "traced"

    settings: Mapping[str, Any] = field(
        default_factory=dict
    )  # Inductor's. A pass may replace them.
    least_peak: LeastPeak | None = None  # Given under a budget.
    cuts: Sequence[int] = ()  # The steps, by position, that are to start a segment.
    # What the passes want done to the graph's compiled form, outermost first.
    wrappers: list[Callable[..., Any]] = field(default_factory=list)
    changed_gradients: bool = False  # Whether the joint graph will no longer be stock's.

    @property
    def has_budget(self) -> bool:
        return self.least_peak is not None


@dataclass
class JointContext(Context):
    stage = "joint"

    num_forward_outputs: int | None = None  # None means all.
    weight_indices: Collection[int] = ()  # The inputs that outlive the step.
    parameter_indices: Collection[int] = ()  # Those among them that are no buffers.
    promised_outputs: Sequence[torch.Tensor | None] = ()  # Dynamo's example for each output.
    graph_break: str | None = None  # The line of the one that ends the graph.
    stock: Stock | None = None  # Given whenever the graph is about to be partitioned.
    has_own_partitioner: bool = False
    boundary: Boundary = field(default_factory=Boundary)
    has_budget: bool = False
    seeds_read: int | None = None  # From the segment's input of seeds.

    def will_partition(self, graph_module: GraphModule) -> bool:
        return graph_module is self.root and self.stock is not None

    def weights(self, graph_module: GraphModule) -> list[Node]:
        """The graph's parameters and buffers."""
        return self._inputs(graph_module, self.weight_indices)

    def joint(self, graph_module: GraphModule) -> Joint:
        """The halves of a graph that `will_partition`, or of a copy of it."""
        assert self.stock is not None
        graph = graph_module.graph
        inputs = graph.find_nodes(op="placeholder")
        weights = [inputs[index] for index in self.weight_indices if index < len(inputs)]
        return Joint(graph, self.stock.num_outputs, weights, self.boundary)

    def ownership(self, graph_module: GraphModule) -> Ownership:
        """What backward may read in a graph that `will_partition`."""
        assert self.stock is not None
        parameters = self._inputs(graph_module, self.parameter_indices if self.has_budget else ())
        graph, boundary = graph_module.graph, self.boundary
        given = inputs_at(graph, [*boundary.own_inputs, boundary.seeds])
        return Ownership(
            graph, self.stock, parameters, [*given, *outputs_at(graph, boundary.own_outputs)]
        )

    def _inputs(self, graph_module: GraphModule, indices: Collection[int]) -> list[Node]:
        inputs = (
            graph_module.graph.find_nodes(op="placeholder") if graph_module is self.root else []
        )
        return [inputs[index] for index in indices if index < len(inputs)]


@dataclass
class SplitContext(Context):
    stage = "split"

    # While the stage runs on a forward graph: its other half.
    backward: GraphModule | None = None
    num_forward_outputs: int | None = None
    boundary: Boundary = field(default_factory=Boundary)
    # Under a budget: the outputs that are worth making again, and the levels that were found.
    remade_outputs: Collection[int] = ()
    menu: Menu | None = None


STAGES: dict[Stage, type[Context]] = {
    kind.stage: kind for kind in (TracedContext, JointContext, SplitContext)
}

# A pass is called with a graph alone, as `torch.fx` calls passes, so its context travels here.
current: contextvars.ContextVar[Context] = contextvars.ContextVar("fxpasses_context")


@contextlib.contextmanager
def running_in(context: Context) -> Iterator[None]:
    token = current.set(context)
    try:
        yield
    finally:
        current.reset(token)
