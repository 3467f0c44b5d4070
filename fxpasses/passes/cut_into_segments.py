"""Cut a deep graph into segments, each an autograd node of its own."""

import functools
from dataclasses import replace

import torch
from torch.fx import GraphModule

from .. import _torch, config
from ..graph.nodes import examples_of, outputs
from ..graph.segments import steps_of
from ..graph.strides import is_forbidden
from ..graph.values import requires_grad
from ..segmentation.cuts import CutChooser
from .infra import Context, Pass, context_of


class CutIntoSegments(Pass):
    """Cut the graph at its repeated blocks, so that backward hands gradients over block by block.

    1. A block is a stretch of calls that repeats with equal constants and shapes. It is cut where
       the fewest bytes cross, at a module's edge if there is a choice.
    2. Equal segments are traced, planned and compiled once.
    3. Where nothing repeats, it cuts if that takes a fifth off the peak of a step that accumulates.
    4. Small blocks share a segment. A small graph stays whole, and so does one without gradients
       unless there is a budget.
    5. Under a `memory_budget` it also cuts small blocks, and long stretches with no repeats,
       unless the step could reach a lower peak without those cuts, as where a stretch runs in
       tiles. It cuts after each size that depends on data too, so that the rest is planned when
       that size is known. A block that a loop in eager code calls is cut as with no budget.

    It makes no cut that a write, a returned view, a tensor subclass, a derivative inside the graph
    or a setting other than autocast and the grad mode would cross, nor one that makes backward save
    much more. It declines under CUDA graphs and DDP's own cuts, and with no budget for sizes that
    depend on data.

    It runs after every other pass on Dynamo's graph, wherever it stands in the list.
    """

    def rewrite(self, graph_module: GraphModule) -> bool:
        context = context_of(graph_module)
        steps, results = steps_of(graph_module.graph), outputs(graph_module.graph)
        is_compiled = context.compiler is not None and graph_module is context.root
        trains = any(map(requires_grad, results))
        if not (is_compiled and steps and (trains or context.policy.cuts_without_gradients)):
            return False
        # What crosses a cut in a block would be held for each of its calls.
        as_it_is = replace(config.WITHOUT_BUDGET, waits_for_sizes=True)
        policy = as_it_is if context.boundary.held_again else context.policy
        chooser = CutChooser(graph_module, policy, self.remark)
        cuts, needed = chooser.cuts, chooser.after_told_sizes()
        if (cuts or needed) and (reason := _why_whole(graph_module, context)):
            first = steps[min(cuts + needed)]
            self.remark(first, f"the graph stays whole: {reason}", applied=False)
            return False
        if (around := self._around_tiles(graph_module, chooser, context)) is not None:
            cuts = around
        elif trains and not (needed or chooser.surely_pays()):
            cuts = self._lower(graph_module, chooser, context)
        context.cuts = sorted({*cuts, *needed})
        for cut in context.cuts:
            self.remark(steps[cut], "a segment starts here, and hands its gradients over by itself")
        return False

    def _around_tiles(
        self, graph_module: GraphModule, chooser: CutChooser, context: Context
    ) -> list[int] | None:
        """The cuts outside stretches that run in tiles, if a budget surely reaches lower so."""
        inside = chooser.in_bulges(chooser.cuts) if context.policy.trades_time else {}
        others = [cut for cut in chooser.cuts if cut not in inside]
        if not inside or chooser.after_told_sizes():
            return None
        # A cut holds what crosses it, and then that tensor's gradient too.
        if context.least_peak(graph_module, others) > 2 * max(inside.values()):
            return None
        first = steps_of(graph_module.graph)[min(inside)]
        self.remark(first, "no cut here: what would cross it is made in tiles", applied=False)
        return others

    def _lower(self, graph_module: GraphModule, chooser: CutChooser, context: Context) -> list[int]:
        """The policy's cuts, or those made with no budget."""
        usual = CutChooser(graph_module, config.WITHOUT_BUDGET, lambda *_, **__: None).cuts
        peak = functools.partial(context.least_peak, graph_module)
        if chooser.surely_pays(usual) or peak(chooser.cuts) <= peak(usual):
            return chooser.cuts
        first = steps_of(graph_module.graph)[min({*chooser.cuts} - {*usual})]
        reason = "no more cuts for the budget: what crosses them would raise the peak"
        self.remark(first, reason, applied=False)
        return usual


def _why_whole(graph_module: GraphModule, context: Context) -> str | None:
    graph = graph_module.graph
    if _torch.inductor.setting(context.settings, "triton.cudagraphs"):
        return "a CUDA graph is recorded for one set of weights"
    if _torch.dynamo.is_ddp_bucket():
        return "DDP has cut it at its buckets"
    if not all(isinstance(each, torch.Tensor | torch.SymInt) for each in examples_of(graph_module)):
        return "an input is neither a tensor nor a size"
    if graph_module.state_dict() or any(node.op == "call_module" for node in graph.nodes):
        return "it holds modules or weights of its own"
    has_data_sizes = any(node.meta.get("unbacked_bindings") for node in graph.nodes)
    if has_data_sizes and not context.policy.waits_for_sizes:
        return "a value in it depends on data"
    if any(map(is_forbidden, graph.nodes)):
        return "a view in it needs a copy, and a write must reach both"
    return None
