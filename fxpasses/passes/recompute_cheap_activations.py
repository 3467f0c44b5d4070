"""Choose what to save by exact bytes, and rebuild the rest in backward."""

import operator
from collections.abc import Collection

from torch.fx import GraphModule, Node

from .. import _torch
from ..graph.listing import operation_name
from ..graph.meta import WHY_SAVED
from ..graph.nodes import data_users, nbytes, tensor_of, value_of
from ..graph.storage import is_view, with_views
from ..memory.cut import cheapest_cut
from ..memory.live_bytes import Estimate, estimate
from ..memory.ownership import Ownership
from ..memory.plan import Joint, Plan, plan_for, stocks_plan
from ..memory.prices import Prices
from ..memory.step import planned_step
from ..memory.tags import tag_for_partitioner
from ..pipeline import JointContext, JointPass

REBUILT = "rebuilt in backward from smaller or already saved tensors"
MOST_TENSORS_SAVED_FOR_THE_PEAK = 8


class RecomputeCheapActivations(JointPass):
    """Save the fewest bytes from which backward can cheaply rebuild what it needs.

    1. Activations, norms, casts and other memory-bound operators may be repeated.
    2. Fused attention may be, if all of it is at most 3% of the step's multiplications.
    3. Matmuls, convolutions, random numbers, collectives and custom operators never are.
    4. A weight is free to save, a view costs its whole base, and a mask costs one bit an element.
    5. A repeated operator reads the caller's memory only as `Ownership` allows, or a private copy.
    6. A tensor is saved after all if the chain that rebuilds it would raise the peak by more.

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
        prices = Prices(joint, ownership)
        cut = cheapest_cut(prices.needed, prices)
        if cut is None:
            self.remark(None, "backward needs a value that cannot be priced", applied=False)
            return False
        stock = stocks_plan(joint, context.stock)
        limit, is_stock_unsafe = estimate(planned_step(stock)), ownership.is_misread_by(stock.order)
        plan, live = _lower_peak(joint, set(cut.computed), ownership, limit)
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
        if not (rebuilt or shrunk or is_stock_unsafe):
            return False
        for node in rebuilt:
            if _is_read_outside(node, joint.forward):
                self.remark(node, REBUILT)
        tag_for_partitioner(plan)
        return True


def _lower_peak(
    joint: Joint, rebuilt: set[Node], ownership: Ownership, limit: Estimate
) -> tuple[Plan, Estimate]:
    """Also save each tensor whose rebuilding would hold, at the peak, far more than its size.

    While the peak is above `limit`, any gain is enough.
    """

    def judged(rebuilt: Collection[Node]) -> tuple[Plan, Estimate]:
        plan = plan_for(joint, rebuilt, ownership)
        return plan, estimate(planned_step(plan))

    def may_save(node: Node) -> bool:
        is_free = "recompute" not in node.meta and not ownership.must_rebuild(node)
        return node in rebuilt and is_free and tensor_of(node) is not None

    plan, best = judged(rebuilt)
    for _ in range(MOST_TENSORS_SAVED_FOR_THE_PEAK):
        alive, is_over = list(filter(may_save, best.at_peak)), best.exceeds(limit)
        # The last ones to be rebuilt are those that the chain was rebuilt for.
        nodes = alive[-MOST_TENSORS_SAVED_FOR_THE_PEAK:] if is_over else alive[2:][-3:]
        trials = {node: judged(rebuilt - {node}) for node in nodes}
        gains = {
            node: best.peak - trial.peak - (0 if is_over else nbytes(value_of(node)))
            for node, (_, trial) in trials.items()
        }
        if not gains or max(gains.values()) <= 0:
            break
        node = max(gains, key=gains.__getitem__)
        plan, best = trials[node]
        rebuilt = rebuilt - {node}
    return plan, best


def _why_saved(node: Node, joint: Joint, is_cheapest: bool) -> str:
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    if "recompute" in node.meta:
        return "your checkpoint policy saves it"
    if not is_cheapest:
        return "rebuilding it would raise the peak"
    if maker in joint.cheap or maker not in joint.forward:
        return "cheaper to save than to rebuild"
    if getattr(maker.target, "namespace", None) == "fxpasses":
        return "a gradient that forward computed, to save the logits"
    return f"made by {operation_name(maker)}, which is not repeated"


def _is_read_outside(node: Node, forward: set[Node]) -> bool:
    users = (user for view in with_views(node) for user in data_users(view) if not is_view(user))
    return tensor_of(node) is not None and any(
        user not in forward and user.op != "output" for user in users
    )
