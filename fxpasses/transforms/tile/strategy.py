"""Tiles as a plan that a budget may choose."""

from collections.abc import Iterator, Sequence

from torch.fx import GraphModule

from ... import config
from ...graph.joint import is_tangent
from ...graph.nodes import constants_of, inputs_of
from ...graph.storage import with_views
from ...graph.values import example_sizes, shape_of
from ...liveness.segment_chain import Option
from ...ops.registry import FUSED_ATTENTION, MULTIPLICATIONS
from ...plan import SegmentPlan
from ...planning.split_graph import SplitGraph
from ...planning.strategies import Strategy
from . import Tiler, lacks_bulge
from .seeds import large_tensors


class Tiling(Strategy):
    """For the stretches that have to be recomputed to run in tiles, such as a segment's MLP."""

    def goes_on_from(
        self, graph: SplitGraph, plans: Sequence[SegmentPlan]
    ) -> Sequence[SegmentPlan]:
        """At a long context also from the last that keeps attention's result, which costs most."""
        nodes = graph.forward.graph.nodes
        attention = [node for node in nodes if node in FUSED_ATTENTION]
        total = sum(map(MULTIPLICATIONS, nodes))
        if sum(map(MULTIPLICATIONS, attention)) <= config.SHARE_OF_LONG_ATTENTION * total:
            return plans[-1:]
        results = {n.name for each in attention for part in each.users for n in with_views(part)}
        return [*[n for n in plans[1:-1] if results.isdisjoint(n.recomputed)][-1:], plans[-1]]

    def offers(self, graph: SplitGraph, last: SegmentPlan) -> Iterator[tuple[str, SegmentPlan]]:
        yield "tiled", last

    def forward(self, half: GraphModule, graph: SplitGraph, plan: SegmentPlan) -> GraphModule:
        tiler = _tiled(half, graph)
        where = "backward" if any(map(is_tangent, inputs_of(half.graph))) else "forward"
        for outcome in (each for each in tiler.outcomes if each.is_tiled):
            text = f"tensors of shape {list(example_sizes(shape_of(outcome.seed)))} {outcome.text}"
            graph.remarks.append((outcome.seed, f"in {where}, if the budget demands it, {text}"))
        return tiler.graph_module

    backward = forward

    def rerun(self, half: GraphModule, graph: SplitGraph) -> GraphModule:
        return _tiled(half, graph).graph_module

    def time(self, so_far: int, before: GraphModule, after: GraphModule) -> int:
        """A loop hides the bytes that its body passes over, but not the matmuls that it adds."""
        plain, looped = (sum(map(MULTIPLICATIONS, half.graph.nodes)) for half in (before, after))
        return int((so_far + max(0, looped - plain)) * (1 + config.PRICE_OF_TILES))

    def pays(self, option: Option, last: Option) -> bool:
        return option.backward.peak() < (1 - config.LEAST_GAIN_OF_A_VARIANT) * last.backward.peak()


def _tiled(half: GraphModule, graph: SplitGraph) -> Tiler:
    constants = constants_of(half.graph)
    seeds = large_tensors(
        half.graph, constants.smallest_tiled_bytes * constants.share_tiled_for_a_budget
    )
    tiler = Tiler(half, graph.is_compiled, lacks_bulge).run(seeds)
    tiler.graph_module.recompile()
    return tiler
