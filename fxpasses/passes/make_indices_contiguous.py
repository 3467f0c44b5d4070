"""Backward kernels that read their indices as contiguous memory, whatever the strides say."""

import torch
from torch.fx import GraphModule

from ..graph.builder import Builder, reroute
from ..graph.listing import operation_name
from ..graph.nodes import arguments
from ..pipeline import SplitContext, SplitPass

aten = torch.ops.aten

KERNELS = (
    aten.adaptive_max_pool3d_backward.default,
    aten.fractional_max_pool2d_backward.default,
    aten.fractional_max_pool3d_backward.default,
)


class MakeIndicesContiguous(SplitPass):
    """Hand those kernels contiguous indices, as eager's forward makes them and Inductor may not."""

    def run(self, graph_module: GraphModule, context: SplitContext) -> bool:
        graph = graph_module.graph
        nodes = [n for op in KERNELS for n in graph.find_nodes(op="call_function", target=op)]
        for node in nodes:
            build, indices = Builder(node), arguments(node)["indices"]
            copy = build.contiguous_copy(indices)
            if context.compiler != "eager":
                copy = build.with_fixed_strides(copy)
            reroute([node], indices, copy)
            self.remark(node, f"{operation_name(node)} gets its indices contiguous")
        return bool(nodes)
