"""Keep Inductor from holding freed memory for later, where that is what makes the peak."""

from dataclasses import replace

from torch.fx import GraphModule

from ..graph.meta import NO_REUSE
from ..graph.nodes import constants_of
from ..liveness.estimate import estimate
from .infra import Pass, context_of


class FreeBuffersEarly(Pass):
    """Turn Inductor's reuse of buffers off, if the peak falls by it.

    Inductor holds a dead buffer for a later one of its size whenever its own estimate of the peak
    allows. That estimate is too high, and knows nothing of the scratch memory of kernels.

    It applies only where allocating is nearly free, as under CUDA's caching allocator.
    """

    stage = "split"

    def rewrite(self, graph_module: GraphModule) -> bool:
        context = context_of(graph_module)
        is_cheap = constants_of(graph_module.graph).caches_allocations
        if not (is_cheap and context.backward and context.compiler == "inductor"):
            return False
        pair = context.pair(graph_module, context.backward)
        if not estimate(pair).exceeds(estimate(replace(pair, reuses_buffers=False))):
            return False
        for half in (graph_module, context.backward):
            half.graph.output_node().meta[NO_REUSE] = True
        self.remark(None, "dead buffers are freed at once, which lowers the peak")
        return True
