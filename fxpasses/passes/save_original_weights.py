"""Save a weight itself for backward, never a copy of it."""

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from ..analysis.layout import KEEP_STRIDES, is_copied_for_convolution, runs_channels_last
from ..analysis.saved import first_reader, forward_nodes, with_views
from .base import Pass, current_context

aten = torch.ops.aten

CASTS = (torch.ops.prims.convert_element_type.default, aten._to_copy.default)


class SaveOriginalWeights(Pass):
    """Have backward convert a weight again, since the original stays alive anyway.

    1. A cast of a weight, as autocast makes, is repeated in backward.
    2. A convolution's operand that is an input of the graph is saved as it came, and not as the
       channels-last copy that Inductor made of it.

    It leaves a cast that a checkpoint policy covers, and one that moves between devices.
    """

    stage = "joint"

    def rewrite(self, graph_module: GraphModule) -> bool:
        context = current_context()
        if graph_module is not context.root or context.num_forward_outputs is None:
            return False
        graph = graph_module.graph
        forward = forward_nodes(graph, context.num_forward_outputs)
        backward = {node for node in graph.nodes if node not in forward}
        changed = []
        for weight in context.weights(graph_module):
            for cast in _casts_of(weight):
                if cast in forward and first_reader(cast, among=backward):
                    cast.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
                    self.remark(cast, "backward casts the weight again, in place of a saved copy")
                    changed.append(cast)
        if context.compiler == "inductor" and runs_channels_last(graph_module):
            for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
                for operand in node.args[:2] if node in forward else ():
                    original = _before_casts(operand)
                    if is_copied_for_convolution(original) and first_reader(
                        operand, among=backward
                    ):
                        original.meta[KEEP_STRIDES] = True
                        reason = "an operand is saved as it came, not as a channels-last copy"
                        self._remark(node, reason, about=original)
                        changed.append(original)
        return bool(changed)


def _casts_of(weight: Node) -> list[Node]:
    return [
        user
        for node in with_views(weight)
        for user in node.users
        if user.target in CASTS and "device" not in user.kwargs and "recompute" not in user.meta
    ]


def _before_casts(node: Node) -> Node:
    return _before_casts(node.all_input_nodes[0]) if node.target in CASTS else node
