"""Have backward see the choices that forward made: its masks, its indices and its random draws."""

from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from ...config import constants_for
from ...graph.joint import gradient_nodes, inputs_at, is_to_be_recomputed
from ...graph.meta import SENSITIVE
from ...graph.nodes import data_users
from ...graph.values import value_of
from ...ops.registry import CASTS, DRAWN_FROM_SEED
from ...ops.rounding import exact_sources, is_choice, is_sensitive, round_before_ties
from ..infra import Pass, context_of


class KeepChoices(Pass):
    """Mark each choice that rounding could change, so that no plan makes it a second time.

    1. A choice between two half-precision tensors is made on values that are rounded as eager mode
       rounds them. Otherwise a value would not equal its own maximum, which is stored rounded.
    2. Where a second draw from one seed may give other numbers, a checkpoint saves what was drawn,
       or the mask that is made of it.

    It leaves a choice that reads only the caller's inputs, which backward gets unchanged.
    """

    stage = "joint"

    def rewrite(self, graph_module: GraphModule) -> bool:
        context = context_of(graph_module)
        if context.compiler is None:
            return False
        graph = graph_module.graph
        late = gradient_nodes(graph) if context.stock is not None else {}
        # A budget may have the segment before compute these again.
        rerun = inputs_at(graph, context.boundary.own_inputs)
        for node in graph.nodes:
            if node not in late and is_choice(node):
                sources = exact_sources(node.all_input_nodes)
                if any(n.op == "call_function" or n in rerun for n in sources):
                    node.meta[SENSITIVE] = True
        rounded = round_before_ties(graph) if context.compiler == "inductor" else []
        for node in rounded:
            self.remark(node, "both sides are rounded to half precision before they are compared")
        saved = [_mask_of(node) for node in graph.nodes if _is_drawn_twice(node)]
        for node in saved:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            self.remark(node, "saved in your checkpoint, since a second draw could differ")
        return bool(rounded or saved)


def _is_drawn_twice(node: Node) -> bool:
    if not (node in DRAWN_FROM_SEED and is_to_be_recomputed(node)):
        return False
    return not constants_for(value_of(node).device).draws_alike_twice


def _mask_of(drawn: Node) -> Node:
    """The comparison that alone reads the numbers, or else the numbers."""
    node = drawn
    while len(users := data_users(node)) == 1:
        if is_sensitive(users[0]):
            return users[0]
        if users[0] not in CASTS:
            break
        node = users[0]
    return drawn
