"""Choose what to save by exact bytes, and rebuild the rest in backward."""

import operator

from torch.fx import GraphModule, Node

from .. import _torch
from ..graph.listing import operation_name
from ..graph.meta import WHY_SAVED
from ..graph.nodes import tensor_of
from ..graph.rounding import is_sensitive, round_before_attention
from ..graph.storage import is_view, readers_of
from ..memory.cut import cheapest_cut
from ..memory.live_bytes import estimate
from ..memory.plan import Joint, stocks_plan
from ..memory.prices import Prices
from ..memory.search import with_lower_peak
from ..memory.step import planned_step
from ..memory.tags import tag_for_partitioner
from ..pipeline import JointContext, JointPass

REBUILT = "rebuilt in backward from smaller or already saved tensors"


class RecomputeCheapActivations(JointPass):
    """Save the fewest bytes from which backward can cheaply rebuild what it needs.

    1. Activations, norms, casts and other memory-bound operators may be repeated.
    2. Fused attention may be, if all of it is at most 3% of the step's multiplications.
    3. Matmuls, convolutions, random numbers, collectives and custom operators never are.
    4. A weight is free to save, a view costs its whole base, and a mask costs one bit an element.
    5. A repeated operator reads the caller's memory only as `Ownership` allows, or a private copy.
    6. A tensor is saved after all if the chain that rebuilds it would raise the peak by more.
    7. At the peak a weight's gradient goes before its input's, to free what was rebuilt for it.
    8. A choice that rounding could change is saved. Scores are rebuilt only with their maxima,
       and attention's queries and keys only with forward's own rounding.

    The user's own checkpoint tags stand. It declines when its plan would peak higher than stock's,
    and when the user has set a memory budget or a partitioner.
    """

    def applies(self, graph_module: GraphModule, context: JointContext) -> bool:
        return context.will_partition(graph_module)

    def run(self, graph_module: GraphModule, context: JointContext) -> bool:
        assert context.stock is not None
        if context.has_own_partitioner or _torch.partitioner.has_memory_budget(graph_module):
            self.remark(None, "your memory budget or partitioner decides", applied=False)
            return False
        _torch.partitioner.prepare_for_partition(graph_module)
        joint, ownership = context.joint(graph_module), context.ownership(graph_module)
        prices = Prices(joint, ownership, context.stock)
        cut = cheapest_cut(prices.needed, prices)
        if cut is None:
            reason = "backward needs a value that can be neither saved nor rebuilt"
            self.remark(next(iter(prices.unknown), None), reason, applied=False)
            return False
        stock = stocks_plan(joint, context.stock)
        limit, is_stock_unsafe = estimate(planned_step(stock)), ownership.is_misread_by(stock.order)
        plan, live = with_lower_peak(joint, frozenset(cut.computed), ownership, limit, prices.ties)
        if live.exceeds(limit) and not is_stock_unsafe:
            self.remark(None, "rebuilding would raise the peak", applied=False)
            return False
        cheapest = set(cut.saved)
        for node in plan.saved:
            if node.op == "call_function":
                node.meta[WHY_SAVED] = _why_saved(node, joint, node in cheapest)
        rebuilt = [
            node
            for node in plan.rebuilt
            if node in joint.forward and not is_view(node) and "recompute" not in node.meta
        ]
        # PyTorch's partitioner does not know that a mask or a sign can be packed.
        shrunk = any(node not in joint.forward for node in plan.packed)
        if not (rebuilt or shrunk or plan.waits or is_stock_unsafe):
            return False
        for node in rebuilt:
            if _is_read_outside(node, joint.forward):
                self.remark(node, REBUILT)
        for node in plan.waits.values():
            self.remark(node, "the weight's gradient is taken first, which lowers the peak")
        round_before_attention(joint.graph, {*plan.rebuilt})
        tag_for_partitioner(plan)
        return True


def _why_saved(node: Node, joint: Joint, is_cheapest: bool) -> str:
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    if "recompute" in node.meta:
        return "your checkpoint policy saves it"
    if is_sensitive(maker):
        return "a choice, which rounding could change if backward made it again"
    if not is_cheapest:
        return "rebuilding it would raise the peak"
    if maker in joint.cheap or maker not in joint.forward:
        return "cheaper to save than to rebuild"
    if getattr(maker.target, "namespace", None) == "fxpasses":
        return "made a chunk at a time, and saved in place of the logits"
    return f"made by {operation_name(maker)}, which is not repeated"


def _is_read_outside(node: Node, forward: set[Node]) -> bool:
    outside = (user for user in readers_of(node) if user not in forward and user.op != "output")
    return tensor_of(node) is not None and any(outside)
