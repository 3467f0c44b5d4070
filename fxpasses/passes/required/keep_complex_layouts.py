"""Keep Inductor from laying complex numbers out channels-last."""

from torch.fx import GraphModule

from ...graph.nodes import graph_modules, torch_name
from ...graph.values import tensors_in
from ..infra import Pass, context_of


class KeepComplexLayouts(Pass):
    """Leave every layout as eager mode has it, in a graph with convolutions and complex numbers.

    Inductor would part the pairs that `view_as_complex` needs side by side, and its copy of a
    lazily conjugated tensor is not conjugated.
    """

    def rewrite(self, graph_module: GraphModule) -> bool:
        context = context_of(graph_module)
        if context.compiler != "inductor" or graph_module is not context.root:
            return False
        nodes = [node for module in graph_modules(graph_module) for node in module.graph.nodes]
        if not any((torch_name(node) or "").startswith("conv") for node in nodes):
            return False
        first = next((n for n in nodes if any(t.is_complex() for t in tensors_in([n]))), None)
        if first is not None:
            context.settings = {**context.settings, "layout_optimization": False}
            self.remark(first, "convolutions keep their layout, which complex pairs rely on")
        return False
