"""A head and whatever loss follows it, a tile of logits at a time."""

import operator

from torch.fx import GraphModule, Node

from .. import config
from ..graph.joint import forward_nodes
from ..graph.nodes import arguments, calls_of, data_operands, outputs
from ..graph.values import bytes_of, example_sizes, shape_of
from ..liveness.estimate import estimate_forward
from ..ops.heads import Head, find_heads, widens
from ..planning.partition import stocks_partition
from ..runtime.tile_loop import in_tiles
from ..transforms.tags import save_private_copy
from ..transforms.tile import tiled
from .infra import Context, Pass, context_of


class ChunkCrossEntropy(Pass):
    """Run a head and its loss over tiles of rows, forward and backward, whatever the loss.

    1. A head is a matmul with a wide result. From there the rule follows operators that work
       within each row, slices of rows and sums over them, up to results that are small.
    2. Heads that meet share a loop. Inductor compiles its body once, for tiles of any length.
    3. If the gradient is linear in one number, or with a frozen head in one for each row, forward
       takes it and backward scales it. Otherwise, and in float16, backward runs the head again.
    4. A half-precision weight's gradient is added up in float32. Where that total would rival the
       logits, it is taken over tiles of classes, which need none.
    5. Logits that are also returned are written by the loop, and exist once.

    It declines when an operator needs several rows of logits at once, when they leave the graph
    without a loss, and when the peak would not fall.
    """

    stage = "joint"

    def rewrite(self, graph_module: GraphModule) -> bool:
        context = context_of(graph_module)
        # The loop is a custom operator, which a saved program could not load without us.
        if context.compiler not in ("inductor", "eager") or graph_module is not context.root:
            return False
        forward = forward_nodes(graph_module.graph, context.num_forward_outputs)
        heads = [head.node for head in find_heads(forward) if self._has_loss(head, context)]
        fuses = context.compiler == "inductor"
        trials = tiled(graph_module, heads, self._stays_whole, is_compiled=fuses, is_joint=True)
        best = _best(trials, graph_module, heads, context) if trials else None
        for head in heads:
            if best is None:
                self._stays_whole(head, "tiles would not lower the peak")
            else:
                again = "backward computes them again"
                price = "no matmul runs twice" if _runs(best) == len(heads) else again
                self.remark(head, f"{_logits(head)} are made a tile at a time, and {price}")
        if best is not None:
            graph_module.graph = best.graph
        return best is not None

    def _has_loss(self, head: Head, context: Context) -> bool:
        results = outputs(head.node.graph)[: context.num_forward_outputs]
        returned = next((node for node in head.wide if node in results), None)
        if returned is None or context.stock is None or not widens(head.node, config.BEYOND_AN_MLP):
            return bool(head.readers)
        if context.graph_break is not None:
            why = "a graph break here comes before their last use"
            why += "; remove it (TORCH_LOGS=graph_breaks tells its cause)"
        elif head.readers:
            why = "they are returned; have the compiled function return the loss alone"
        else:
            why = "they are returned without a loss; compute it inside the compiled function"
        self._stays_whole(head.node, why, returned, context.graph_break or "")
        return bool(head.readers)

    def _stays_whole(self, head: Node, why: str, cause: Node | None = None, line: str = "") -> None:
        self.remark(cause or head, f"{_logits(head)} stay whole: {why}", applied=False, source=line)


def _logits(head: Node) -> str:
    return f"logits of shape {list(example_sizes(shape_of(head)))}"


def _runs(trial: GraphModule) -> int:
    """Of the heads' matmuls."""
    return sum(len(arguments(loop)["lefts"]) for loop in calls_of(trial.graph, in_tiles()))


def _best(
    trials: list[GraphModule], graph_module: GraphModule, heads: list[Node], context: Context
) -> GraphModule | None:
    for trial in trials:
        _protect_operands(trial, context)
    limit = _peak(graph_module, context) - config.LEAST_BYTES_SPARED_BY_TILES
    peaks = ((_peak(trial, context), trial) for trial in trials)
    # A matmul less is worth as much memory as a tile takes.
    price = config.TILE_SHARE * max(map(bytes_of, heads))
    lower = [(peak + price * _runs(trial), trial) for peak, trial in peaks if peak < limit]
    return min(lower, key=operator.itemgetter(0))[1] if lower else None


def _peak(graph_module: GraphModule, context: Context) -> int:
    if context.stock is None:
        return estimate_forward(graph_module.graph).peak
    return stocks_partition(context.joint(graph_module), context.stock).estimate(packs=False).peak


def _protect_operands(graph_module: GraphModule, context: Context) -> None:
    """A loop in backward recomputes forward's work, on tensors that may be the caller's."""
    if context.stock is None:
        return
    ownership, joint = context.ownership(graph_module), context.joint(graph_module)
    for node in joint.backward:
        for operand in data_operands(node) if node.name not in context.stock.names else ():
            if not ownership.may_read(node, operand):
                save_private_copy(operand, [node])
