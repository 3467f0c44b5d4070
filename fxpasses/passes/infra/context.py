"""What a pass may know: where the graph came from, and what becomes of it."""

import contextvars
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.fx import GraphModule, Node

from ... import config
from ...config import Policy
from ...graph.joint import inputs_at, outputs_at
from ...graph.nodes import input_index, inputs_of
from ...graph.segments import Boundary
from ...graph.values import bytes_of
from ...liveness.graph_pair import GraphPair, pair_of
from ...liveness.segment_chain import SegmentOptions
from ...planning.ownership import Ownership, Stock
from ...planning.partition import Joint

Stage = Literal["traced", "joint", "split"]
STAGES: tuple[Stage, ...] = "traced", "joint", "split"
# "eager" and "inductor" are the backend's compilers; "unknown" is functorch's `fw_compiler`.
Compiler = Literal["eager", "inductor", "unknown"]


@dataclass(frozen=True)
class Remark:
    """One rewrite that a pass made or declined."""

    pass_name: str
    applied: bool
    reason: str
    source: str  # "file.py:12", or empty if the graph does not say
    module: str  # as in `named_modules`
    node: str


@dataclass
class Context:
    stage: Stage = "traced"
    # With None the graph goes back to the user, whose inputs may have any strides.
    compiler: Compiler | None = None
    root: GraphModule | None = None  # The outermost graph, which the other fields describe.
    remarks: list[Remark] = field(default_factory=list)
    policy: Policy = field(default_factory=lambda: config.WITHOUT_BUDGET)
    boundary: Boundary = field(default_factory=Boundary)

    # The traced stage has Dynamo's graph, which is not functional.
    settings: Mapping[str, Any] = field(default_factory=dict)  # Inductor's, for a pass to replace.
    # The lowest peak that a step could reach with these cuts. It traces a copy of the graph.
    least_peak: Callable[[GraphModule, Sequence[int]], int] = lambda graph_module, cuts: 0
    cuts: Sequence[int] = ()  # The steps, by position, that are to start a segment.
    # What the passes want done to the graph's compiled form, outermost first.
    wrappers: list[Callable[..., Any]] = field(default_factory=list)
    changed_gradients: bool = False  # Whether the joint graph will no longer be stock's.

    # The joint stage has forward and backward together, in ATen and without writes.
    num_forward_outputs: int | None = None  # None means all.
    weight_indices: Collection[int] = ()  # The inputs that outlive the step.
    parameters: Collection[int] = ()  # Which inputs of the traced graph are parameters.
    promised_outputs: Sequence[torch.Tensor | None] = ()  # Dynamo's example for each output.
    graph_break: str | None = None  # The line of the one that ends the graph.
    stock: Stock | None = None  # Given whenever the graph is about to be partitioned.
    has_own_partitioner: bool = False
    seeds_read: int | None = None  # From the segment's input of seeds.

    # The split stage has forward, and then backward. An inference graph is a forward alone.
    backward: GraphModule | None = None  # While the stage has its forward.
    options: SegmentOptions | None = None

    def weights(self, graph_module: GraphModule) -> list[Node]:
        """The parameters and buffers of the outermost graph, or of a copy of it."""
        return [n for i, n in enumerate(inputs_of(graph_module.graph)) if i in self.weight_indices]

    def joint(self, graph_module: GraphModule) -> Joint:
        assert self.stock is not None
        weights = self.weights(graph_module)
        return Joint(graph_module.graph, self.stock.num_outputs, weights, self.boundary)

    def pair(self, forward: GraphModule, backward: GraphModule) -> GraphPair:
        assert self.num_forward_outputs is not None
        return pair_of(forward, backward, self.num_forward_outputs, self.boundary)

    def ownership(self, graph_module: GraphModule) -> Ownership:
        assert self.stock is not None
        graph, boundary = graph_module.graph, self.boundary
        parameters = (n for n in self.weights(graph_module) if input_index(n) in self.parameters)
        large = [n for n in parameters if bytes_of(n) > self.policy.largest_saved_cast_bytes]
        own = inputs_at(graph, [*boundary.own_inputs, boundary.seeds])
        return Ownership(graph, self.stock, large, [*own, *outputs_at(graph, boundary.own_outputs)])


# A pass is called with a graph alone, as `torch.fx` calls passes, so its context travels here.
current: contextvars.ContextVar[Context] = contextvars.ContextVar("fxpasses_context")


def context_of(graph_module: GraphModule) -> Context:
    """For the graph that a pass has been given. A nested one has only the compiler and policy."""
    context = current.get(None) or Context(root=graph_module)
    if graph_module is context.root:
        return context
    return Context(context.stage, context.compiler, context.root, context.remarks, context.policy)
