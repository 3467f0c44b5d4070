"""The passes as AOTAutograd's hooks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.fx import GraphModule

from . import _torch
from .analysis.nodes import outputs, tensor_of
from .passes.base import Context, Stage
from .pipeline import Pipeline
from .raw_indices import make_indices_contiguous
from .recording import Recorder

Pair = tuple[GraphModule, GraphModule]


@dataclass
class Hooks:
    """Runs each stage of a pipeline for one traced graph, and tells `recorder` if given."""

    pipeline: Pipeline
    compiler: Literal["eager", "inductor", "unknown"]
    recorder: Recorder | None = None
    partitioner: Callable[..., Pair] | None = None
    promised_outputs: Sequence[torch.Tensor | None] = ()
    wrappers: list[Callable[..., Any]] = field(default_factory=list)
    # False after a compile means that it came from AOTAutograd's cache.
    ran_joint_stage: bool = False

    def run(self, stage: Stage, graph_module: GraphModule, **facts: Any) -> GraphModule:
        self.ran_joint_stage |= stage == "joint"
        context = Context(self.compiler, promised_outputs=self.promised_outputs, **facts)
        snapshots = self.recorder.record.snapshots if self.recorder else None
        graph_module = self.pipeline.run(stage, graph_module, context, snapshots)
        if self.recorder:
            self.recorder.record.remarks += context.remarks
            self.recorder.traced_passes += context.changed_by if stage == "traced" else []
        return graph_module

    def traced(self, graph_module: GraphModule) -> GraphModule:
        graph_module = self.run("traced", graph_module, wrappers=self.wrappers)
        self.promised_outputs = [tensor_of(node) for node in outputs(graph_module.graph)]
        return graph_module

    def inference(self, graph_module: GraphModule) -> GraphModule:
        # Under `torch.func.grad`, backward's kernels are in such a graph.
        return self._finish_backward(self.run("joint", graph_module))

    def partition(self, joint: GraphModule, inputs: Any, **options: Any) -> Pair:
        split = self.partitioner or _torch.min_cut_partition
        num_outputs = options["num_fwd_outputs"]
        if self.recorder:
            self.recorder.before_passes(joint)
        weights = options.get("static_lifetime_input_indices") or ()
        facts = {"num_forward_outputs": num_outputs, "has_own_partitioner": bool(self.partitioner)}
        joint = self.run("joint", joint, weight_indices=weights, **facts)
        forward, backward = split(joint, inputs, **options)
        forward = self.run("split", forward, backward=backward, **facts)
        backward = self._finish_backward(backward)
        if self.recorder:
            self.recorder.after_passes(
                forward, backward, num_outputs, lambda stock: split(stock, inputs, **options)
            )
        return forward, backward

    def _finish_backward(self, graph_module: GraphModule) -> GraphModule:
        graph_module = self.run("split", graph_module)
        make_indices_contiguous(graph_module, may_change_layout=self.compiler != "eager")
        return graph_module


def partition(joint: GraphModule, inputs: Sequence[Any], **options: Any) -> Pair:
    """A `partition_fn` for `functorch.compile`: the default passes, then PyTorch's min-cut."""
    owned = _torch.copy_graph_module(joint)
    return Hooks(Pipeline(None), "unknown").partition(owned, inputs, **options)


def decompositions() -> dict[Any, Callable[..., Any]]:
    """The default passes' rules, for the `decompositions` of `functorch.compile`."""
    return Pipeline(None).decompositions({})
