"""Give a segment the random numbers that it would have had in the whole graph."""

from torch.fx import GraphModule

from .. import _torch
from ..graph.nodes import input_index, value_of
from ..pipeline import JointContext, JointPass


class ShareSeeds(JointPass):
    """Have a segment read its seeds from an input, so that a step draws them all at once.

    Inductor draws a graph's seeds in one call. Several smaller calls would give other numbers on a
    GPU, and on any device if eager mode's random operators come between them.
    """

    def applies(self, graph_module: GraphModule, context: JointContext) -> bool:
        return graph_module is context.root and context.boundary.seeds is not None

    def run(self, graph_module: GraphModule, context: JointContext) -> bool:
        graph = graph_module.graph
        inputs = graph.find_nodes(op="placeholder")
        seeds = next(node for node in inputs if input_index(node) == context.boundary.seeds)
        context.seeds_read = 0
        for node in graph.find_nodes(op="call_function", target=_torch.inductor_prims.seeds):
            drawn, given = value_of(node), value_of(seeds)
            if drawn.device == given.device and len(drawn) <= len(given):
                self.remark(
                    next(iter(node.users), node), "its seeds are drawn with the whole graph's"
                )
                node.replace_all_uses_with(seeds)
                graph.erase_node(node)
                context.seeds_read = len(drawn)
        return bool(context.seeds_read)
