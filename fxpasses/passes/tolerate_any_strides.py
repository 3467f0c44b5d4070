"""Views that hold whatever strides an eager kernel returns."""

import torch
from torch.fx import GraphModule

from ..graph.nodes import tensor_of
from ..graph.strides import merges_dimensions
from ..pipeline import SplitContext, SplitPass

aten = torch.ops.aten


class TolerateAnyStrides(SplitPass):
    """Turn each view that merges dimensions into `reshape`, as Inductor does for itself.

    Eager kernels do not always return the strides that were traced.
    """

    def applies(self, graph_module: GraphModule, context: SplitContext) -> bool:
        return context.compiler == "eager"

    def run(self, graph_module: GraphModule, context: SplitContext) -> bool:
        modified = False
        for node in graph_module.graph.find_nodes(op="call_function", target=aten.view.default):
            base, result = tensor_of(node.args[0]), tensor_of(node)
            if base is None or result is None or merges_dimensions(base, result.shape):
                node.target, modified = aten.reshape.default, True
                self.remark(node, "now reshape, in case a kernel returns other strides than traced")
        return modified
