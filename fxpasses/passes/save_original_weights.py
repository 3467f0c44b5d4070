"""Save a weight itself for backward, never a copy of it."""

import torch
from torch.fx import GraphModule, Node

from ..graph.halves import first_reader, forward_nodes
from ..graph.meta import KEEP_STRIDES
from ..memory.costs import PRODUCTS, packet_of
from ..memory.layout import is_copied_for_convolution, runs_channels_last
from ..memory.ownership import Ownership
from ..memory.tags import rebuild
from ..pipeline import JointContext, JointPass

aten = torch.ops.aten


class SaveOriginalWeights(JointPass):
    """Have backward convert a weight again, since the original stays alive anyway.

    1. Under a budget, the cast of a large parameter for a matmul or a convolution, as autocast
       makes, is repeated in backward.
    2. A convolution's operand that is an input of the graph is saved as it came, as in eager mode,
       and not as the channels-last copy that Inductor made of it.

    With no budget it leaves every cast, since eager mode lets a weight change once it is cast. It
    always leaves the cast of a buffer or of a parameter that the graph writes to, one that a
    checkpoint policy covers, and one that moves between devices.
    """

    def applies(self, graph_module: GraphModule, context: JointContext) -> bool:
        return context.will_partition(graph_module)

    def run(self, graph_module: GraphModule, context: JointContext) -> bool:
        graph, ownership = graph_module.graph, context.ownership(graph_module)
        forward = forward_nodes(graph, context.num_forward_outputs)
        products = {n for n in graph.nodes if n not in forward and packet_of(n) in PRODUCTS}
        casts = [
            node
            for node in graph.nodes
            if node in forward and "recompute" not in node.meta and ownership.is_weights_cast(node)
            if first_reader(node, among=products)
        ]
        for cast in casts:
            rebuild(cast)
            self.remark(cast, "backward casts the weight again, in place of a saved copy")
        if context.compiler != "inductor" or not runs_channels_last(graph_module):
            return bool(casts)
        kept = []
        for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
            for operand in node.args[:2] if node in forward else ():
                original = _original(operand, ownership)
                if is_copied_for_convolution(original) and first_reader(operand, among=products):
                    original.meta[KEEP_STRIDES] = True
                    reason = "an operand is saved as it came, not as a channels-last copy"
                    self.remark(node, reason, about=original)
                    kept.append(original)
        return bool(casts or kept)


def _original(operand: Node, ownership: Ownership) -> Node:
    return operand.all_input_nodes[0] if ownership.is_weights_cast(operand) else operand
