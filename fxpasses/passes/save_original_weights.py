"""Save a weight itself for backward, never a copy of it."""

from torch.fx import GraphModule

from ..graph.joint import first_reader, forward_nodes
from ..graph.meta import KEEP_STRIDES
from ..graph.nodes import aten, calls_of
from ..liveness.inductor.layout import is_copied_for_convolution, runs_channels_last
from ..ops.heads import factors_of
from ..ops.registry import PRODUCTS
from ..transforms.tags import tag_recomputed
from .infra import Pass, context_of


class SaveOriginalWeights(Pass):
    """Have backward convert a weight again, since the original stays alive anyway.

    1. Under a budget, the cast of a large parameter for a matmul or a convolution, as autocast
       makes, is recomputed in backward.
    2. A convolution's operand that is an input of the graph is saved as it came, as in eager mode,
       and not as the channels-last copy that Inductor made of it.

    With no budget it leaves every cast, since eager mode lets a weight change once it is cast. It
    always leaves the cast of a buffer or of a parameter that the graph writes to, one that a
    checkpoint policy covers, and one that moves between devices.
    """

    stage = "joint"

    def rewrite(self, graph_module: GraphModule) -> bool:
        context = context_of(graph_module)
        if context.stock is None:
            return False
        graph, ownership = graph_module.graph, context.ownership(graph_module)
        forward = forward_nodes(graph, context.num_forward_outputs)
        products = {n for n in graph.nodes if n not in forward and n in PRODUCTS}
        untagged = (n for n in graph.nodes if n in forward and "recompute" not in n.meta)
        casts = [n for n in untagged if ownership.is_weights_cast(n) and first_reader(n, products)]
        for cast in casts:
            tag_recomputed(cast)
            self.remark(cast, "backward casts the weight again, in place of a saved copy")
        if context.compiler != "inductor" or not runs_channels_last(graph_module):
            return bool(casts)
        kept = []
        for node in calls_of(graph, aten.convolution.default):
            for operand in factors_of(node) if node in forward else ():
                is_cast = ownership.is_weights_cast(operand)
                original = operand.all_input_nodes[0] if is_cast else operand
                if is_copied_for_convolution(original) and first_reader(operand, among=products):
                    original.meta[KEEP_STRIDES] = True
                    reason = "an operand is saved as it came, not as a channels-last copy"
                    self.remark(node, reason, about=original)
                    kept.append(original)
        return bool(casts or kept)
