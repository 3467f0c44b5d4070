"""Keep Inductor from holding freed memory for later, where that is what makes the peak."""

import dataclasses

from torch.fx import GraphModule

from ..graph.meta import NO_REUSE
from ..memory.device import constants_of
from ..memory.live_bytes import estimate
from ..memory.step import split_step
from ..pipeline import SplitContext, SplitPass


class FreeBuffersEarly(SplitPass):
    """Turn Inductor's reuse of buffers off, if the peak falls by it.

    Inductor holds a dead buffer for a later one of its size whenever its own estimate of the peak
    allows. That estimate is too high, and knows nothing of the scratch memory of kernels.

    It applies only where allocating is nearly free, as under CUDA's caching allocator.
    """

    def applies(self, graph_module: GraphModule, context: SplitContext) -> bool:
        is_forward = graph_module is context.root and context.backward is not None
        is_cheap = constants_of(graph_module.graph).caches_allocations
        return is_forward and is_cheap and context.compiler == "inductor"

    def run(self, graph_module: GraphModule, context: SplitContext) -> bool:
        assert context.backward is not None and context.num_forward_outputs is not None
        step = split_step(
            graph_module, context.backward, context.num_forward_outputs, context.boundary
        )
        if not estimate(step).exceeds(estimate(dataclasses.replace(step, reuses_buffers=False))):
            return False
        for half in (graph_module, context.backward):
            half.graph.output_node().meta[NO_REUSE] = True
        self.remark(None, "dead buffers are freed at once, which lowers the peak")
        return True
