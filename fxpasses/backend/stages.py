"""The way of one graph, or of one segment, through the joint and split stages."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx import GraphModule

from .. import _torch
from ..graph.nodes import inputs_of
from ..liveness.segment_chain import SegmentOptions
from ..passes import pipeline_of, with_required_passes
from ..passes.infra import Context, Observer, Pipeline
from ..passes.infra.context import Stage
from ..passes.required.repeat_within_budget import RepeatWithinBudget
from ..planning.ownership import Halves, Stock
from ..transforms.tags import require


@dataclass
class Stages:
    """AOTAutograd calls `partition`, or for a graph without gradients Inductor `inference`."""

    pipeline: Pipeline
    facts: Context  # What every stage knows.
    observer: Observer = field(default_factory=Observer)
    partitioner: Callable[..., Halves] | None = None  # The user's own.
    # These two are known once the stages have run.
    seeds_read: int | None = None
    options: SegmentOptions | None = None
    restored: Any = None  # The variants that a cache had, in which case no stage runs.

    def inference(self, graph_module: GraphModule) -> GraphModule:
        graph_module = self._run(graph_module, self._context("joint"))
        # Under `torch.func.grad`, backward's kernels are in such a graph.
        graph_module = self._run(graph_module, self._context("split"))
        return self._with_options(graph_module, self._context("split"))

    def partition(self, joint: GraphModule, inputs: Any, **flags: Any) -> Halves:
        def split(partitioner: Callable[..., Halves], graph_module: GraphModule) -> Halves:
            halves = partitioner(graph_module, inputs, **flags)
            _torch.tracing.restore_descriptions(halves[0].graph, graph_module.graph, num_outputs)
            return halves

        num_outputs, nodes = flags["num_fwd_outputs"], inputs_of(joint.graph)
        min_cut = functools.partial(split, _torch.min_cut_partition)
        stock = Stock(_torch.graphs.copy_graph_module(joint), num_outputs, min_cut)
        context = self._context(
            "joint",
            num_forward_outputs=num_outputs,
            weight_indices=set(flags.get("static_lifetime_input_indices") or ()),
            stock=stock,
            has_own_partitioner=self.partitioner is not None,
        )
        joint = self._run(joint, context)
        # With no backend around the graph, AOTAutograd refuses a second derivative by these alone.
        for node in context.joint(joint).trained if context.compiler == "unknown" else ():
            if node in context.weights(joint) and node.name in stock.saved:
                require(node, "must_be_in_backward", after=inputs_of(joint.graph)[-1])
        forward, backward = split(self.partitioner or _torch.min_cut_partition, joint)
        with_backward = functools.partial(self._context, "split", num_forward_outputs=num_outputs)
        forward = self._run(forward, with_backward(backward=backward))
        backward = self._run(backward, self._context("split"))
        if any("desc" in node.meta for node in nodes):  # A nested region's inputs have none.
            forward = self._with_options(forward, with_backward(backward=backward))
        if self.partitioner is not None:
            theirs = functools.partial(split, self.partitioner)
            context.stock = Stock(stock.joint, num_outputs, theirs)
        self.observer.was_split((forward, backward), context)
        return forward, backward

    def _with_options(self, forward: GraphModule, context: Context) -> GraphModule:
        """This comes last, since the options are made from both graphs as they will run."""
        if context.policy.trades_time:
            forward = Pipeline([RepeatWithinBudget()]).run(forward, context, self.observer)
            self.options = context.options
        return forward

    def _run(self, graph_module: GraphModule, context: Context) -> GraphModule:
        graph_module = with_required_passes(self.pipeline).run(graph_module, context, self.observer)
        self.seeds_read = context.seeds_read if context.seeds_read is not None else self.seeds_read
        return graph_module

    def _context(self, stage: Stage, **more: Any) -> Context:
        return replace(self.facts, stage=stage, remarks=[], **more)


def partition(joint: GraphModule, inputs: Sequence[Any], **options: Any) -> Halves:
    """A `partition_fn` for `functorch.compile`: the default passes, then PyTorch's min-cut."""
    stages = Stages(pipeline_of(None), Context(compiler="unknown"))
    return stages.partition(_torch.graphs.copy_graph_module(joint), inputs, **options)


def decompositions() -> dict[Any, Callable[..., Any]]:
    """The default passes' rules, for the `decompositions` of `functorch.compile`."""
    return pipeline_of(None).decompositions({})
