"""Choose what to save by exact bytes, and rebuild the rest in backward."""

import operator
from collections.abc import Collection

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from .. import _torch
from ..analysis.cut import Costs, Cut, cheapest_cut
from ..analysis.listing import operation_name
from ..analysis.liveness import Peak, backward_peak
from ..analysis.nodes import (
    data_users,
    is_collective,
    nbytes,
    outputs,
    reads_only_metadata,
    tensor_of,
    value_of,
)
from ..analysis.packing import encoding_of, packed_bytes
from ..analysis.recomputable import cheap_nodes
from ..analysis.saved import (
    REBUILT,
    WHY_SAVED,
    forward_nodes,
    gradient_nodes,
    is_view,
    mutated_inputs,
    view_root,
    with_views,
)
from .base import Context, Pass, current_context

# Saving one byte is worth passing over this many in one operator. Without such a price, equal
# savings would tie, and backward could rebuild a residual stream from its very start.
BYTES_REBUILT_PER_BYTE_SAVED = 256
MOST_TENSORS_SAVED_FOR_THE_PEAK = 8

aten = torch.ops.aten

# These read only as much as they return.
GATHERS = (aten.embedding, aten.index, aten._unsafe_index, aten.gather)
RECOMPUTE = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


class RecomputeCheapActivations(Pass):
    """Save the fewest bytes from which backward can cheaply rebuild what it needs.

    1. Activations, norms, casts and other memory-bound operators may be repeated.
    2. Fused attention may be, if all of it is at most 3% of the step's multiplications.
    3. Matmuls, convolutions, random numbers, collectives and custom operators never are.
    4. A weight is free to save, a view costs its whole base, and a mask costs one bit an element.
    5. A tensor is saved after all if the chain that rebuilds it would raise the peak by more.

    The choice goes to the partitioner as checkpoint tags. The user's own tags stand. It declines
    when the user has set a memory budget or a partitioner.
    """

    stage = "joint"

    def rewrite(self, graph_module: GraphModule) -> bool:
        context = current_context()
        if graph_module is not context.root or context.num_forward_outputs is None:
            return False
        if context.has_own_partitioner or _torch.has_memory_budget(graph_module):
            self.remark(None, "your memory budget or partitioner decides", applied=False)
            return False
        _torch.prepare_for_partition(graph_module)
        prices = _Prices(graph_module, context)
        cut = cheapest_cut(prices.needed, prices)
        if cut is None:
            self.remark(None, "backward needs a value that cannot be priced", applied=False)
            return False
        cheapest, cut = set(cut.saved), _lower_peak(cut, prices)
        for node in cut.saved:
            if node.op == "call_function":
                node.meta[WHY_SAVED] = prices.why_saved(node, node in cheapest)
        rebuilt = {
            node: None
            for node in cut.computed
            if node in prices.forward and not is_view(node) and "recompute" not in node.meta
        }
        # PyTorch's partitioner does not know that a mask or a sign can be packed.
        shrunk = any(node not in prices.forward and encoding_of(node) for node in cut.saved)
        if not (rebuilt or shrunk or prices.mutated):
            return False
        for node in graph_module.graph.nodes:
            if node in rebuilt and _is_read_outside(node, prices.forward):
                self.remark(node, REBUILT)
        for node in prices.forward:
            # A wait counts as a side effect, so each half that has its operands would run it.
            if is_collective(node) and node.meta.get("recompute") not in RECOMPUTE:
                node.meta["partitioner_tag"] = "must_be_in_forward"
        for node in cut.computed:
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
        for node in cut.saved:
            if node.op == "call_function" and tensor_of(node) is not None:
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
                if node not in prices.forward:
                    _require_in_forward(node)
        return True


def _lower_peak(cut: Cut, prices: "_Prices") -> Cut:
    """Also save each tensor whose rebuilding would hold, at the peak, far more than its size."""

    def peak_of(computed: Collection[Node]) -> Peak:
        return backward_peak([*prices.backward, *prices.gradients], computed, prices.gradients)

    computed = set(cut.computed)
    peak = peak_of(computed)
    for _ in range(MOST_TENSORS_SAVED_FOR_THE_PEAK):
        rebuilt = [node for node in peak.alive if node in computed and "recompute" not in node.meta]
        # The last ones to be rebuilt are those that the chain was rebuilt for.
        trials = [(peak_of(computed - {node}), node) for node in rebuilt[2:][-3:]]
        gains = [peak.nbytes - trial.nbytes - nbytes(value_of(node)) for trial, node in trials]
        if not gains or max(gains) <= 0:
            break
        peak, node = trials[gains.index(max(gains))]
        computed.remove(node)
    if len(computed) == len(cut.computed):
        return cut
    return Cut(peak.saved, [node for node in peak.order if node in computed])


def _require_in_forward(node: Node) -> None:
    """The partitioner heeds a tag only on what forward needs, and keeps every assertion."""
    with node.graph.inserting_after(node):
        check = node.graph.call_function(aten._assert_tensor_metadata.default, (node,))
    check.meta.update(partitioner_tag="must_be_in_forward", val=None)


class _Prices:
    """What it costs to save each node, and to compute it in backward."""

    def __init__(self, graph_module: GraphModule, context: Context) -> None:
        graph = graph_module.graph
        self.forward = forward_nodes(graph, context.num_forward_outputs)
        self.mutated = mutated_inputs(graph)
        self._weights = set(context.weights(graph_module)) - self.mutated
        self._cheap = cheap_nodes(graph)
        # A costly operator that only backward needs runs there, whether or not it has to.
        # So does all that follows from it, or saving that would pull it into forward.
        gradients = gradient_nodes(graph)
        backward: dict[Node, None] = {}
        for node in graph.nodes:
            if node.op == "call_function" and node not in self.forward:
                is_costly = node not in self._cheap and tensor_of(node) is not None
                follows = any(operand in backward for operand in node.all_input_nodes)
                if is_costly or follows:
                    backward[node] = None
            if node in gradients:
                backward[node] = None
        self.backward = backward
        operands = [
            n for node in backward if not reads_only_metadata(node) for n in node.all_input_nodes
        ]
        results = outputs(graph)[context.num_forward_outputs :]
        self.gradients = [node for node in results if isinstance(node, Node)]
        self.needed = [node for node in (*operands, *self.gradients) if node not in backward]

    def __call__(self, node: Node) -> Costs:
        value, policy = value_of(node), node.meta.get("recompute")
        is_tuple = isinstance(value, tuple | list)
        if node in self.backward or node in self._weights:
            return Costs(0, None)
        if node.op == "get_attr" or not (is_tuple or isinstance(value, torch.Tensor)):
            return Costs(0, None)
        if policy in RECOMPUTE:
            return Costs(None, 0)
        if node.op == "placeholder":
            if node in self.mutated:  # By the time of backward it holds other values.
                return Costs(None, None)
            # The caller often holds an input anyway, so it wins a tie.
            return Costs(_saving(node) * 9 // 10, None)
        if is_view(node):
            return Costs(None, 0) if policy is None else Costs(_saving(view_root(node)), None)
        save = None if is_tuple else _saving(node)
        if policy is not None:
            return Costs(save, None)
        if node not in self.forward:
            return Costs(save, 0)
        return Costs(save, _repeating(node) if node in self._cheap else None)

    def why_saved(self, node: Node, is_cheapest: bool) -> str:
        maker = node.all_input_nodes[0] if node.target is operator.getitem else node
        if "recompute" in node.meta:
            return "your checkpoint policy saves it"
        if not is_cheapest:
            return "rebuilding it would raise the peak"
        if maker in self._cheap or maker not in self.forward:
            return "cheaper to save than to rebuild"
        if getattr(maker.target, "namespace", None) == "fxpasses":
            return "a gradient that forward computed, to save the logits"
        return f"made by {operation_name(maker)}, which is not repeated"


def _saving(node: Node) -> int:
    size = packed_bytes(node) if tensor_of(node) is not None else 0
    return BYTES_REBUILT_PER_BYTE_SAVED * size + 1


def _repeating(node: Node) -> int:
    if node.target is operator.getitem:
        return 0
    indexes = getattr(node.target, "overloadpacket", None) in GATHERS
    tensors = (tensor_of(n) for n in (node, *(() if indexes else node.all_input_nodes)))
    return max((nbytes(tensor) for tensor in tensors if tensor is not None), default=0)


def _is_read_outside(node: Node, forward: set[Node]) -> bool:
    users = (user for view in with_views(node) for user in data_users(view) if not is_view(user))
    return tensor_of(node) is not None and any(
        user not in forward and user.op != "output" for user in users
    )
