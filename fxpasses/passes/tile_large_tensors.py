"""Large tensors and what reads them, a tile at a time, wherever that is no slower."""

import functools
import operator

from torch.fx import GraphModule, Node

from .. import config
from ..graph.joint import forward_nodes
from ..graph.nodes import constants_of, data_operands, reachable
from ..graph.storage import is_view
from ..graph.values import bytes_of, example_sizes, shape_of
from ..liveness.estimate import estimate_forward
from ..ops.heads import Head, find_heads
from ..planning.partition import stocks_partition
from ..planning.tiles.price import TileChoice
from ..transforms.tags import save_private_copy
from ..transforms.tile import Tiler, lacks_bulge
from ..transforms.tile.seeds import large_tensors
from .infra import Context, Pass, context_of


class TileLargeTensors(Pass):
    """Run a stretch whose inside is far larger than its inputs and outputs in tiles along one axis.

    1. Each operator has a rule for the axes that it can be split along. From a large tensor, every
       axis is followed through its like, forward and backward, up to values that are small.
    2. Tiles' results lie side by side, or combine by a sum, a maximum or a log-sum-exp. A result
       that feeds back into the stretch starts another loop, which computes the tiles again.
    3. The axis and the extent with the least price in bytes and time are chosen. Inductor compiles
       each loop's body once, for tiles of any length.
    4. If the gradient is linear in one number, or in one for each row of the results, forward takes
       it and backward scales it. Otherwise, and in float16, backward computes the tiles again.
    5. Totals are kept in float32. A large tensor that is also returned is written by the loop.

    It declines when the step would be slower, which leaves the stretch to a budget's plans, and
    when the peak would not fall. It leaves heads to `ChunkCrossEntropy`.
    """

    stage = "joint"
    _noun = "tensors"

    def rewrite(self, graph_module: GraphModule) -> bool:
        context = context_of(graph_module)
        # The loop is a custom operator, which a saved program could not load without us.
        if context.compiler not in ("inductor", "eager") or graph_module is not context.root:
            return False
        if not (seeds := self._seeds(graph_module, context)):
            return False
        trial, lowers = self._best(graph_module, seeds, context)
        for outcome in trial.outcomes:
            if outcome.is_tiled and lowers:
                self.remark(outcome.seed, f"{self._name(outcome.seed)} {outcome.text}")
            else:
                why = "tiles would not lower the peak" if outcome.is_tiled else outcome.text
                self._stays_whole(outcome.seed, why, outcome.cause)
        if lowers:
            graph_module.graph = trial.graph_module.graph
        return lowers

    def _seeds(self, graph_module: GraphModule, context: Context) -> list[Node]:
        # A loop's results cannot be dropped, so a budget's plans tile all segments but the last.
        if context.policy.trades_time and context.boundary.held_again and context.stock:
            return []
        graph = graph_module.graph
        large = large_tensors(graph, constants_of(graph).smallest_tiled_bytes)
        heads = heads_of(graph_module, context) if large else []
        wide = (node for head in heads for node in head.wide)
        theirs = {
            *reachable(
                wide,
                lambda node: (
                    n for n in (*node.users, *node.all_input_nodes) if n in large or is_view(n)
                ),
            )
        }
        return [node for node in large if node not in theirs]

    def _objection(self, choice: TileChoice, context: Context) -> str | None:
        # A graph with no backward has no plans for a budget to choose from.
        must_fit = context.policy.trades_time and context.stock is None
        slower = "tiles would take more time, so only a `memory_budget` that needs them has them"
        return lacks_bulge(choice) or (None if must_fit or choice.is_no_slower else slower)

    def _best(
        self, graph_module: GraphModule, seeds: list[Node], context: Context
    ) -> tuple[Tiler, bool]:
        """With whether it lowers the peak. Gradients that are taken early may raise that."""
        objection, limit, trials = functools.partial(self._objection, context=context), None, []
        is_compiled, is_joint = context.compiler == "inductor", context.stock is not None
        for is_early in (True, False) if is_joint else (False,):
            trial = Tiler(graph_module, is_compiled, objection, is_joint, is_early).run(seeds)
            done = [outcome for outcome in trial.outcomes if outcome.is_tiled]
            if not done:
                break
            _protect_operands(trial.graph_module, context)
            limit = limit or _peak(graph_module, context) - config.LEAST_BYTES_SPARED_BY_TILES
            if (peak := _peak(trial.graph_module, context)) < limit:
                trials.append((peak + sum(outcome.added_time for outcome in done), trial))
            held, widest = sum(n.held_early for n in done), max(bytes_of(n.seed) for n in done)
            if not held or (trials and held < config.TILE_SHARE * widest):
                break
        return (min(trials, key=operator.itemgetter(0))[1], True) if trials else (trial, False)

    def _stays_whole(self, seed: Node, why: str, cause: Node | None = None, line: str = "") -> None:
        self.remark(
            cause or seed, f"{self._name(seed)} stay whole: {why}", applied=False, source=line
        )

    def _name(self, seed: Node) -> str:
        return f"{self._noun} of shape {list(example_sizes(shape_of(seed)))}"


def heads_of(graph_module: GraphModule, context: Context) -> list[Head]:
    return find_heads(forward_nodes(graph_module.graph, context.num_forward_outputs))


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
