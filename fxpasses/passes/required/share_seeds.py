"""Give a segment the random numbers that it would have had in the whole graph."""

from torch.fx import GraphModule

from ... import _torch
from ...graph.joint import inputs_at
from ...graph.nodes import calls_of
from ...graph.values import value_of
from ..infra import Pass, context_of


class ShareSeeds(Pass):
    """Have a segment read its seeds from an input, so that a step draws them all at once.

    Inductor draws a graph's seeds in one call. Several smaller calls would give other numbers on a
    GPU, and on any device if eager mode's random operators come between them.
    """

    stage = "joint"

    def rewrite(self, graph_module: GraphModule) -> bool:
        context = context_of(graph_module)
        if context.boundary.seeds is None:
            return False
        graph = graph_module.graph
        (seeds,) = inputs_at(graph, [context.boundary.seeds])
        context.seeds_read = 0
        for node in calls_of(graph, _torch.inductor_prims.seeds):
            drawn, given = value_of(node), value_of(seeds)
            if drawn.device == given.device and len(drawn) <= len(given):
                reader = next(iter(node.users), node)
                self.remark(reader, "its seeds are drawn with the whole graph's")
                node.replace_all_uses_with(seeds)
                graph.erase_node(node)
                context.seeds_read = len(drawn)
        return bool(context.seeds_read)
