"""The way of one graph, or of one segment, through the joint and split stages."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import GraphModule

from .. import _torch
from ..graph.nodes import input_index
from ..graph.segments import Boundary
from ..memory.levels import Menu
from ..memory.stock import Pair, Stock
from ..memory.tags import keep_saved
from ..passes import pipeline_of, with_required_passes
from ..passes.repeat_within_budget import RepeatWithinBudget
from ..pipeline import Compiler, JointContext, Observer, Pipeline, SplitContext


@dataclass
class Stages:
    """AOTAutograd calls `partition`, or for a graph without gradients Inductor `inference`."""

    pipeline: Pipeline
    compiler: Compiler
    observer: Observer = field(default_factory=Observer)
    partitioner: Callable[..., Pair] | None = None  # The user's own.
    parameters: Collection[int] = ()  # Which inputs of the traced graph are parameters.
    graph_break: str | None = None
    promised_outputs: Sequence[torch.Tensor | None] = ()
    boundary: Boundary = field(default_factory=Boundary)
    has_budget: bool = False

    def __post_init__(self) -> None:
        self._passes = with_required_passes(self.pipeline)
        self.seeds_read: int | None = None  # Until the joint stage has run.
        self.menu: Menu | None = None

    def inference(self, graph_module: GraphModule) -> GraphModule:
        graph_module = self._joint(graph_module, self._joint_context())
        # Under `torch.func.grad`, backward's kernels are in such a graph.
        graph_module = self._passes.run(graph_module, SplitContext(self.compiler), self.observer)
        return self._with_levels(graph_module, SplitContext(self.compiler))

    def partition(self, joint: GraphModule, inputs: Any, **options: Any) -> Pair:
        def split(partitioner: Callable[..., Pair], graph_module: GraphModule) -> Pair:
            pair = partitioner(graph_module, inputs, **options)
            _torch.tracing.restore_descriptions(pair[0].graph, graph_module.graph, num_outputs)
            return pair

        num_outputs = options["num_fwd_outputs"]
        weights = options.get("static_lifetime_input_indices") or ()
        nodes = joint.graph.find_nodes(op="placeholder")
        context = self._joint_context(
            num_forward_outputs=num_outputs,
            weight_indices=weights,
            parameter_indices=[i for i in weights if input_index(nodes[i]) in self.parameters],
            has_own_partitioner=self.partitioner is not None,
        )
        min_cut = functools.partial(split, _torch.min_cut_partition)
        context.stock = Stock(_torch.graphs.copy_graph_module(joint), num_outputs, min_cut)
        joint = self._joint(joint, context)
        # With no backend around the graph, AOTAutograd refuses a second derivative by these alone.
        for node in context.joint(joint).trained if self.compiler == "unknown" else ():
            if node in context.weights(joint) and node.name in context.stock.saved:
                keep_saved(node)
        forward, backward = split(self.partitioner or _torch.min_cut_partition, joint)
        halves = SplitContext(
            self.compiler,
            backward=backward,
            num_forward_outputs=num_outputs,
            boundary=self.boundary,
        )
        forward = self._passes.run(forward, halves, self.observer)
        backward = self._passes.run(backward, SplitContext(self.compiler), self.observer)
        if any("desc" in node.meta for node in nodes):  # A nested region's inputs have none.
            forward = self._with_levels(forward, replace(halves, backward=backward, remarks=[]))
        if self.partitioner is not None:
            context.stock = context.stock.split_by(functools.partial(split, self.partitioner))
        self.observer.was_split(forward, backward, context)
        return forward, backward

    def _with_levels(self, forward: GraphModule, context: SplitContext) -> GraphModule:
        """This comes last, since the levels are made from both halves as they will run."""
        if self.has_budget:
            passed_on = ((i, self.promised_outputs[i]) for i in self.boundary.own_outputs)
            context.remade_outputs = [i for i, t in passed_on if t is not None and t.requires_grad]
            forward = Pipeline([RepeatWithinBudget()]).run(forward, context, self.observer)
            self.menu = context.menu
        return forward

    def _joint(self, graph_module: GraphModule, context: JointContext) -> GraphModule:
        graph_module = self._passes.run(graph_module, context, self.observer)
        self.seeds_read = context.seeds_read if context.seeds_read is not None else self.seeds_read
        return graph_module

    def _joint_context(self, **facts: Any) -> JointContext:
        return JointContext(
            self.compiler,
            promised_outputs=self.promised_outputs,
            graph_break=self.graph_break,
            boundary=self.boundary,
            has_budget=self.has_budget,
            **facts,
        )


def partition(joint: GraphModule, inputs: Sequence[Any], **options: Any) -> Pair:
    """A `partition_fn` for `functorch.compile`: the default passes, then PyTorch's min-cut."""
    owned = _torch.graphs.copy_graph_module(joint)
    return Stages(pipeline_of(None), "unknown").partition(owned, inputs, **options)


def decompositions() -> dict[Any, Callable[..., Any]]:
    """The default passes' rules, for the `decompositions` of `functorch.compile`."""
    return pipeline_of(None).decompositions({})
