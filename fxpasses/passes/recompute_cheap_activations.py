"""Choose what to save by exact bytes, and recompute the rest in backward."""

from torch.fx import GraphModule, Node

from .. import _torch
from ..graph.describe import operation_name
from ..graph.meta import WHY_SAVED
from ..graph.nodes import maker_of
from ..graph.storage import is_view, readers_of
from ..graph.values import tensor_nodes
from ..ops.rounding import is_sensitive, round_before_attention
from ..planning.frontier import FirstPlan
from ..planning.partition import Joint, stocks_partition
from ..transforms.tags import tag_for_partitioner
from .infra import Pass, context_of

RECOMPUTED = "recomputed in backward from smaller or already saved tensors"


class RecomputeCheapActivations(Pass):
    """Save the fewest bytes from which backward can cheaply recompute what it needs.

    1. Activations, norms, casts and other memory-bound operators may be recomputed.
    2. Fused attention may be, if all of it is at most 3% of the step's multiplications.
    3. Matmuls, convolutions, random numbers, collectives and custom operators never are.
    4. A weight is free to save, a view costs its whole base, and a mask costs one bit an element.
    5. A recomputed operator reads the caller's memory only as `Ownership` allows, or a copy of it.
    6. A tensor is saved after all if the chain that recomputes it would raise the peak by more.
    7. At the peak a weight's gradient goes before its input's, to free what it has recomputed.
    8. A choice that rounding could change is saved. Scores are recomputed only with their maxima,
       and attention's queries and keys only with forward's own rounding.

    The user's own checkpoint tags stand. It declines when its plan would peak higher than stock's,
    and when the user has set a memory budget or a partitioner.
    """

    stage = "joint"

    def rewrite(self, graph_module: GraphModule) -> bool:
        context = context_of(graph_module)
        if context.stock is None:
            return False
        if context.has_own_partitioner or _torch.partitioner.has_memory_budget(graph_module):
            self.remark(None, "your memory budget or partitioner decides", applied=False)
            return False
        _torch.partitioner.prepare_for_partition(graph_module)
        joint, ownership = context.joint(graph_module), context.ownership(graph_module)
        planner = FirstPlan(joint, ownership, context.stock)
        if planner.cut is None:
            reason = "backward needs a value that can be neither saved nor recomputed"
            self.remark(next(iter(planner.unknown), None), reason, applied=False)
            return False
        stock = stocks_partition(joint, context.stock)
        limit, is_stock_unsafe = stock.estimate(), ownership.is_misread_by(stock.order)
        partition, live = planner.with_lower_peak(limit)
        if live.exceeds(limit) and not is_stock_unsafe:
            self.remark(None, "recomputing would raise the peak", applied=False)
            return False
        cheapest = set(planner.cut.saved)
        for node in partition.saved:
            if node.op == "call_function":
                node.meta[WHY_SAVED] = _why_saved(node, joint, node in cheapest)
        again = (n for n in partition.recomputed if n in joint.forward and not is_view(n))
        recomputed = [node for node in again if "recompute" not in node.meta]
        # PyTorch's partitioner does not know that a mask or a sign can be packed.
        shrunk = any(node not in joint.forward for node in partition.packed)
        if not (recomputed or shrunk or partition.waits or is_stock_unsafe):
            return False
        for node in tensor_nodes(recomputed):
            if any(n not in joint.forward and n.op != "output" for n in readers_of(node)):
                self.remark(node, RECOMPUTED)
        for node in partition.waits.values():
            self.remark(node, "the weight's gradient is taken first, which lowers the peak")
        round_before_attention(joint.graph, {*partition.recomputed})
        tag_for_partitioner(partition)
        return True


def _why_saved(node: Node, joint: Joint, is_cheapest: bool) -> str:
    maker = maker_of(node)
    if "recompute" in node.meta:
        return "your checkpoint policy saves it"
    if is_sensitive(maker):
        return "a choice, which rounding could change if backward made it again"
    if not is_cheapest:
        return "recomputing it would raise the peak"
    if maker in joint.cheap or maker not in joint.forward:
        return "cheaper to save than to recompute"
    if getattr(maker.target, "namespace", None) == "fxpasses":
        return "made a tile at a time, and saved in place of a larger tensor"
    return f"made by {operation_name(maker)}, which is not recomputed"
