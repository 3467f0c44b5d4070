"""Backward kernels that read their indices as contiguous memory, whatever the strides say."""

from typing import Any

from torch.fx import GraphModule

from ...graph.builder import Builder, reroute
from ...graph.describe import operation_name
from ...graph.nodes import arguments, aten, calls_of
from ..infra import Pass, context_of

# Operator: the operands that it reads so, on the CPU or on CUDA.
KERNELS: dict[Any, tuple[str, ...]] = {
    aten.adaptive_max_pool3d_backward.default: ("indices",),
    aten.fractional_max_pool2d_backward.default: ("indices",),
    aten.fractional_max_pool3d_backward.default: ("indices",),
    # The first raises on other strides. Their other indices come straight from forward's kernel.
    aten._embedding_bag_backward.default: ("indices", "offsets"),
    aten._embedding_bag_per_sample_weights_backward.default: ("indices", "offsets"),
}


class MakeIndicesContiguous(Pass):
    """Hand those kernels contiguous indices, as eager's forward makes them and Inductor may not."""

    stage = "split"

    def rewrite(self, graph_module: GraphModule) -> bool:
        nodes = calls_of(graph_module.graph, *KERNELS)
        for node in nodes:
            build = Builder(node)
            for indices in [arguments(node)[name] for name in KERNELS[node.target]]:
                copy = build.contiguous_copy(indices)
                if context_of(graph_module).compiler != "eager":
                    copy = build.with_fixed_strides(copy)
                reroute([node], indices, copy)
            self.remark(node, f"{operation_name(node)} gets its indices contiguous")
        return bool(nodes)
