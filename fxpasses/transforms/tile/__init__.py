"""Running wide matmuls, and what reads their results, a tile of rows at a time."""

from collections.abc import Callable, Iterator

from torch.fx import GraphModule, Node

from ... import _torch, config
from ...graph.builder import UnknownLength
from ...graph.values import example_sizes, value_of
from ...liveness.segment_chain import Option
from ...ops.heads import factors_of, widens
from ...ops.registry import MULTIPLICATIONS
from ...plan import SegmentPlan
from ...planning.split_graph import SplitGraph
from ...planning.strategies import Strategy
from ..tags import remove_waits
from .early import take_gradients_early
from .outline import outline
from .regions import Refusal
from .restate import restated


def tiled(
    graph_module: GraphModule,
    heads: list[Node],
    decline: Callable[[Node, str, Node | None], None] = lambda head, reason, cause: None,
    *,
    is_compiled: bool,
    is_joint: bool = False,
) -> list[GraphModule]:
    """Tiled copies to choose from. A head that cannot be tiled is taken out of `heads`."""

    def attempts() -> Iterator[GraphModule]:
        for is_early in (True, False) if is_joint else (False,):
            trial, names = _torch.graphs.copy_graph_module(graph_module), {n.name for n in heads}
            starts = restated(trial.graph, [n for n in trial.graph.nodes if n.name in names])
            remove_waits(trial.graph)  # Each would split a loop in two.
            if not is_early or take_gradients_early(trial.graph, starts):
                outline(trial.graph, starts, is_compiled=is_compiled)
                yield trial

    while heads:
        try:
            return list(attempts())
        except Refusal as refusal:
            names, reason, cause = {n.name for n in refusal.heads}, refusal.reason, refusal.node
        except UnknownLength:
            names, reason, cause = set(), "the graph's inputs do not tell one of their sizes", None
        for head in [head for head in heads if head.name in names] or list(heads):
            heads.remove(head)
            decline(head, reason, cause)
    return []


class Tile(Strategy):
    """For a segment's wide stretches, such as its MLP."""

    def offers(self, graph: SplitGraph, last: SegmentPlan) -> Iterator[tuple[str, SegmentPlan]]:
        yield "tiled", last

    def forward(self, half: GraphModule, graph: SplitGraph, plan: SegmentPlan) -> GraphModule:
        heads = list(filter(_starts_wide_rows, half.graph.nodes))
        for each in tiled(half, heads, is_compiled=graph.is_compiled):
            each.recompile()
            return each
        return half

    backward = forward

    def time(self, so_far: int, before: GraphModule, after: GraphModule) -> int:
        """A loop hides the bytes that its body passes over, but not the matmuls that it adds."""
        plain, looped = (sum(map(MULTIPLICATIONS, half.graph.nodes)) for half in (before, after))
        return int((so_far + max(0, looped - plain)) * (1 + config.PRICE_OF_TILES))

    def pays(self, option: Option, last: Option) -> bool:
        return option.backward.peak() < (1 - config.LEAST_GAIN_OF_A_VARIANT) * last.backward.peak()


def _starts_wide_rows(node: Node) -> bool:
    if not widens(node) or value_of(node).ndim != 2:
        return False
    # A weight's gradient has a transposed left factor, and must exist whole.
    return example_sizes(value_of(factors_of(node)[0]).stride())[-1] == 1
