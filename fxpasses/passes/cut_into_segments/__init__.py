"""Cut a deep graph into segments, each an autograd node of its own."""

import torch
from torch.fx import GraphModule

from ... import _torch
from ...graph.nodes import outputs, value_of
from ...graph.segments import steps_of
from ...graph.storage import tensors_in
from ...graph.views import is_forbidden
from ...pipeline import TracedContext, TracedPass
from ...pipeline.context import LeastPeak
from .choice import Choice


class CutIntoSegments(TracedPass):
    """Cut the graph at its repeated blocks, so that backward hands gradients over block by block.

    1. A block is a stretch of calls that repeats with equal constants and shapes. It is cut where
       the fewest bytes cross, at a module's edge if there is a choice.
    2. Equal segments are traced, planned and compiled once.
    3. Where nothing repeats, it cuts if that takes a fifth off the peak of a step that accumulates.
    4. Small blocks share a segment. A small graph, or one without gradients, stays whole.
    5. Under a `memory_budget` it also cuts small blocks, and long stretches with no repeats,
       unless the step could reach a lower peak without those cuts. It cuts after each size that
       depends on data too, so that the rest is planned when that size is known.

    It makes no cut that a write, a returned view, a tensor subclass, a derivative inside the graph
    or a setting other than autocast and the grad mode would cross, nor one that makes backward save
    much more. It declines under CUDA graphs and DDP's own cuts, and with no budget for sizes that
    depend on data.

    It runs after every other pass on Dynamo's graph, wherever it stands in the list.
    """

    def applies(self, graph_module: GraphModule, context: TracedContext) -> bool:
        if context.compiler is None or graph_module is not context.root:
            return False
        results = tensors_in(outputs(graph_module.graph))
        return any(t.requires_grad for t in results) and bool(steps_of(graph_module.graph))

    def run(self, graph_module: GraphModule, context: TracedContext) -> bool:
        choice = Choice(graph_module, self.remark, has_budget=context.has_budget)
        cuts, steps = choice.cuts, steps_of(graph_module.graph)
        needed = choice.after_told_sizes() if context.has_budget else []
        if (cuts or needed) and (reason := _why_whole(graph_module, context)):
            self.remark(
                steps[min(cuts + needed)], f"the graph stays whole: {reason}", applied=False
            )
            return False
        if context.least_peak is not None and not (needed or choice.surely_pays()):
            cuts = self._lower(graph_module, choice, context.least_peak)
        cuts = sorted({*cuts, *needed})
        for cut in cuts:
            self.remark(steps[cut], "a segment starts here, and hands its gradients over by itself")
        context.cuts = cuts
        return False

    def _lower(self, graph_module: GraphModule, choice: Choice, peak: LeastPeak) -> list[int]:
        """The budget's cuts, or those made with no budget."""
        usual = Choice(graph_module, lambda *_, **__: None).cuts
        if choice.surely_pays(usual) or peak(graph_module, choice.cuts) <= peak(
            graph_module, usual
        ):
            return choice.cuts
        first = steps_of(graph_module.graph)[min({*choice.cuts} - {*usual})]
        reason = "no more cuts for the budget: what crosses them would raise the peak"
        self.remark(first, reason, applied=False)
        return usual


def _why_whole(graph_module: GraphModule, context: TracedContext) -> str | None:
    graph = graph_module.graph
    inputs = [value_of(node) for node in graph.find_nodes(op="placeholder")]
    if context.settings.get("triton.cudagraphs", _torch.inductor_config.triton.cudagraphs):
        return "a CUDA graph is recorded for one set of weights"
    if _torch.dynamo.is_ddp_bucket():
        return "DDP has cut it at its buckets"
    if not all(isinstance(value, torch.Tensor | torch.SymInt) for value in inputs):
        return "an input is neither a tensor nor a size"
    if graph_module.state_dict() or any(node.op == "call_module" for node in graph.nodes):
        return "it holds modules or weights of its own"
    if not context.has_budget and any(node.meta.get("unbacked_bindings") for node in graph.nodes):
        return "a value in it depends on data"
    if any(map(is_forbidden, graph.nodes)):
        return "a view in it needs a copy, and a write must reach both"
    return None
