"""A segment's frontier of plans, from the fastest to the leanest: minimum cuts at rising prices.

The first plan recomputes only cheap operators, and is all that runs where there is no budget. It is
made on the joint graph. A later one may recompute any operator that gives the same values again.
It saves a part of what the first saves, so a step can still move on to it after forward has run.
"""

import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .. import config
from ..graph.joint import inputs_at, is_to_be_recomputed
from ..graph.nodes import constants_of, data_operands, maker_of
from ..graph.storage import is_view, readers_of, view_root
from ..graph.strides import is_dense_in, memory_order
from ..graph.values import bytes_of, sizes_among, tensor_nodes, tensor_of, value_of
from ..liveness.estimate import Estimate
from ..liveness.inductor.traits import feeds_only_pointwise
from ..ops.costs import bytes_passed_over, packed_bytes, work
from ..ops.recompute import is_cheap, is_recomputable, random_state_of, recomputed_from
from ..ops.registry import MATMULS
from ..ops.rounding import exact_sources, is_attentions, is_sensitive, ties_of
from ..plan import SegmentPlan
from .min_cut import Prices, cheapest_cut
from .ownership import Ownership, Stock
from .partition import Joint, Partition
from .split_graph import SplitGraph

SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float, type(None))


class PrivateCopy(NamedTuple):
    original: Node


class FirstPlan:
    def __init__(self, joint: Joint, ownership: Ownership, stock: Stock) -> None:
        self._joint, self._ownership = joint, ownership

        def is_stocks(node: Node) -> bool:
            return node.name in stock.in_backward or is_to_be_recomputed(node)

        def is_accepted(score: Node, statistics: list[Node]) -> bool:
            """See `round_before_attention`."""
            return is_stocks(score) or (is_attentions(statistics) and is_cheap(score))

        nodes = set(joint.graph.nodes)
        self._ties = ties_of(joint.graph, nodes - {*joint.backward}, is_accepted)
        sensitive = filter(is_sensitive, joint.backward)
        operands = (operand for node in sensitive for operand in node.all_input_nodes)
        self._as_in_forward = {*exact_sources(operands, is_stocks)} & joint.forward
        self.unknown: list[Node] = []  # Those whose value is of a kind that has no price.
        prices = Prices(
            constants_of(joint.graph).bytes_recomputed_per_byte_saved,
            *(self._bytes, self._time, self._operands, self._ties),
            free={*joint.backward, *joint.weights, *filter(_takes_no_memory, nodes)},
            preferred={node for node in nodes if self._is_callers(node)},
        )
        read = [operand for node in joint.backward for operand in self._operands(node)]
        needed = (value for value in (*read, *joint.gradients) if value not in joint.backward)
        self.cut = cheapest_cut(needed, prices)

    def with_lower_peak(self, limit: Estimate) -> tuple[Partition, Estimate]:
        """Make the change that gains most, until none pays. While over `limit`, any gain pays."""

        def judged(plan: SegmentPlan, price: int = 0) -> tuple[Partition, Estimate, int]:
            partition = Partition(self._joint, plan, self._ownership)
            return partition, partition.estimate(), price

        assert self.cut is not None
        names = frozenset(node.name for node in self.cut.computed)
        tied = names & {n.name for node in self.cut.computed for n in self._ties.get(node, ())}
        partition, best, _ = judged(SegmentPlan(names))
        for _ in range(config.MOST_CHANGES):
            is_over = best.exceeds(limit)
            changes = self._changes(partition.plan, best, tries_all=is_over)
            trials = [judged(plan, price) for plan, price in changes if plan.recomputed >= tied]
            paying = [t for t in trials if t[1].peak + (0 if is_over else t[2]) < best.peak]
            if not paying:
                break
            partition, best, _ = min(paying, key=lambda trial: trial[1].peak + trial[2])
        return partition, best

    def _changes(
        self, plan: SegmentPlan, live: Estimate, *, tries_all: bool
    ) -> Iterator[tuple[SegmentPlan, int]]:
        """Each does something about a recomputed tensor at the peak, and has to gain so much."""
        alive = [node for node in tensor_nodes(live.at_peak) if node.name in plan.recomputed]
        untagged = (node for node in alive if "recompute" not in node.meta)
        savable = [node for node in untagged if not self._ownership.must_recompute(node)]
        # The last ones to be recomputed are those that a chain was recomputed for.
        for node in savable[-config.MOST_CHANGES :] if tries_all else savable[2:][-3:]:
            yield replace(plan, recomputed=plan.recomputed - {node.name}), bytes_of(node)
        price = max(config.NEGLIGIBLE_BYTES, int(config.LEAST_GAIN_OF_A_WAIT * live.peak))
        for node in (node for node in alive if bytes_of(node) > price):
            for waiting, first in _waits_for_readers_of(node, self._joint):
                if not any(step in (waiting.name, first.name) for step, _ in plan.waits):
                    yield replace(plan, waits=(*plan.waits, (waiting.name, first.name))), price

    def _is_callers(self, node: Node) -> bool:
        return node.op == "placeholder" or self._ownership.must_save(node)

    def _is_forced(self, node: Node) -> bool:
        return is_to_be_recomputed(node) or self._ownership.must_recompute(node)

    def _bytes(self, node: Node | PrivateCopy) -> int | None:
        if isinstance(node, PrivateCopy):
            return bytes_of(node.original)
        if not isinstance(value_of(node), Tensor) or self._is_forced(node):
            return None
        if is_view(node) and not self._is_callers(node):
            return packed_bytes(view_root(node)) if "recompute" in node.meta else None
        return packed_bytes(node)

    def _time(self, node: Node | PrivateCopy) -> int | None:
        if isinstance(node, PrivateCopy):
            return None
        if not isinstance(value_of(node), Tensor | tuple | list | dict):
            self.unknown.append(node)
            return None
        if self._is_forced(node):
            return 0
        if self._is_callers(node) or node.meta.get("recompute") is not None:
            return None
        if not is_view(node) and (is_sensitive(node) or node in self._as_in_forward):
            return None
        if is_view(node) or node.target is operator.getitem or node not in self._joint.forward:
            return 0
        return bytes_passed_over(node) if node in self._joint.cheap else None

    def _operands(self, reader: Node) -> list[Node | PrivateCopy]:
        may_read = self._ownership.may_read
        return [n if may_read(reader, n) else PrivateCopy(n) for n in data_operands(reader)]


def _takes_no_memory(node: Node) -> bool:
    value = value_of(node)
    has_tensors = isinstance(value, Tensor | tuple | list | dict)
    return node.op == "get_attr" or isinstance(value, SCALARS) or not (has_tensors or node.args)


def _waits_for_readers_of(recomputed: Node, joint: Joint) -> Iterator[tuple[Node, Node]]:
    """A layer's two gradients, of which the weight's reads `recomputed` and then lets it go.

    Left alone, Inductor recomputes it in the loop that follows the input's gradient, so that the
    two are alive together.
    """

    def products(node: Node) -> list[Node]:
        return [n for n in readers_of(node) if n in joint.backward and n in MATMULS]

    for first in products(recomputed):
        gradients = [n for n in map(view_root, first.all_input_nodes) if n is not recomputed]
        if len(gradients) == 1 and statically_known_true(value_of(first).numel() > 0):
            for other in products(gradients[0]):
                if other < first and feeds_only_pointwise(other):
                    yield other, first


class Anchors:
    """Chooses what the last plan keeps: the fewest bytes from which the rest can be recomputed."""

    def __init__(self, graph: SplitGraph) -> None:
        self._graph, boundary, forward = graph, graph.boundary, graph.forward.graph
        self.own = inputs_at(forward, [*boundary.own_inputs, boundary.seeds])
        shared = inputs_at(forward, [*boundary.shared_inputs, boundary.seeds])
        self.always_held = {*graph.offered} - {*graph.droppable()}
        # Saving a view of all of an input holds that input.
        roots = {view_root(n): n for n in graph.offered if view_root(n).op == "placeholder"}
        self.always_held |= {root for root, n in roots.items() if bytes_of(n) >= bytes_of(root)}
        self._free = self.always_held | ({*self.own} & {*shared})

    def needs_copy(self, node: Node) -> bool:
        """Whether it is an input that the caller is free to change before backward."""
        is_safe = node in self._free or (node in self.own and node not in self._graph.mutated)
        return node.op == "placeholder" and tensor_of(node) is not None and not is_safe

    def choose(self, needed: Sequence[Node], kept: Collection[Node] = ()) -> list[Node] | None:
        """The values to keep, so that `needed` can be had. Those in `kept` are paid for."""
        graph = self._graph
        # Once it is settled which scores are kept, a statistic may not be kept without them.
        tied = {n for statistics in graph.ties.values() for n in statistics if kept}
        sizes = sizes_among(graph.forward.graph.nodes)
        prices = Prices(
            constants_of(graph.forward.graph).bytes_passed_per_byte_kept,
            lambda node: bytes_of(node) if node not in tied and self._can_save(node) else None,
            lambda node: _time(node) and bytes_passed_over(node),
            *(recomputed_from, graph.ties),
            free={*kept, *self._free, *sizes},
            preferred={*graph.offered, *self.own},  # The first plan holds no more for these.
        )
        cut = cheapest_cut(needed, prices)
        return cut and cut.saved

    def _can_save(self, node: Node) -> bool:
        if (tensor := tensor_of(node)) is None or node.op == "get_attr":
            return False
        if node in self._graph.offered or node in self.own:
            return True
        if node.op != "placeholder":
            return not (is_view(node) or self._graph.is_callers(node))
        has_no_offset = statically_known_true(tensor.storage_offset() == 0)
        return has_no_offset and is_dense_in(tensor, memory_order(tensor))


class _Point(NamedTuple):
    kept: set[Node]
    nbytes: int
    time: int


def later_plans(graph: SplitGraph, anchors: Collection[Node]) -> list[SegmentPlan]:
    """From the fastest to the leanest. No mix of two is faster than one between them."""
    optional, needed = {*graph.droppable()} - {*anchors}, graph.needed()

    def best(least: set[Node], most: set[Node], per_byte: int) -> _Point:
        prices = Prices(
            per_byte,
            lambda node: bytes_of(node) if node in most else None,
            *(_time, recomputed_from, graph.ties),
            free=least | ({*graph.offered} - optional),
        )
        cut = cheapest_cut(needed, prices)
        assert cut is not None
        kept = least | (most & {*cut.saved})
        return _Point(kept, sum(map(bytes_of, kept)), sum(_time(n) or 0 for n in cut.computed))

    if not optional:
        return []
    found = [best(optional, optional, 0), best(set(), set(), 0)]
    gap, gaps = config.LEAST_GAP_BETWEEN_PLANS * found[0].nbytes, [(found[0], found[1])]
    while gaps and len(found) < 2 + config.MOST_PLANS_BETWEEN:
        upper, lower = gaps.pop(0)
        # At the price that makes the two equal, the cheapest cut is the one farthest below them.
        per_byte = max(0, lower.time - upper.time) // max(1, upper.nbytes - lower.nbytes)
        middle = best(lower.kept, upper.kept, per_byte)
        if lower.nbytes < middle.nbytes < upper.nbytes:
            if min(upper.nbytes - middle.nbytes, middle.nbytes - lower.nbytes) >= gap:
                found.append(middle)
            halves = (upper, middle), (middle, lower)
            gaps += [(high, low) for high, low in halves if high.nbytes - low.nbytes >= 2 * gap]
    points = sorted(found[1:], key=lambda point: -point.nbytes)
    return [SegmentPlan(frozenset(n.name for n in optional - point.kept)) for point in points]


def _time(node: Node) -> int | None:
    kernel = maker_of(node) if random_state_of(node) else node
    return work(kernel) if is_recomputable(node) else None
