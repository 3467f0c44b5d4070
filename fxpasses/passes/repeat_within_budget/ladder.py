"""What each level keeps, as minimum cuts at several prices of memory against time."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from ... import _torch
from ...graph.halves import mutated_inputs
from ...graph.meta import WHY_SAVED
from ...graph.nodes import nbytes, tensor_of, value_of
from ...graph.rounding import Ties
from ...graph.storage import is_view, view_root
from ...graph.strides import is_dense_in, memory_order
from ...memory.costs import bytes_passed_over, work
from ...memory.cut import Costs, cheapest_cut
from ...memory.tags import PRIVATE_COPY
from .rejoined import Rejoined, operands_to_repeat
from .repeatable import is_repeatable, random_state_of

# Even the last level keeps a byte that spares passing over this many, as a norm's statistics do.
BYTES_PASSED_PER_BYTE_KEPT = 64
# A level between two others is at least this share of the whole range from each.
LEAST_STEP = 0.12
MOST_LEVELS_BETWEEN = 2


def droppable(pair: Rejoined) -> dict[int, Node]:
    """By place. Masks and indices are small, and the user's checkpoint policy stands."""
    return {
        place: node
        for place, node in enumerate(pair.saved)
        if pair.offered.get(node) == place
        and tensor_of(node) is not None
        and value_of(node).is_floating_point()
        and nbytes(value_of(node))
        and not pair.is_callers(node)
        and place not in pair.as_in_forward
        and node.meta.get(WHY_SAVED) != PRIVATE_COPY
        and not {"ac_graph_id", "saved_tensor_with_no_vc_check"} & node.meta.keys()
    }


class Anchors:
    """Chooses what the last level keeps. `own` inputs only pass between segments."""

    def __init__(
        self, pair: Rejoined, ties: Ties, own: Collection[Node], shared: Collection[Node]
    ) -> None:
        self._pair, self._ties, self._own = pair, ties, set(own)
        self._mutated = mutated_inputs(pair.forward.graph)
        self.always_held = {*pair.offered} - {*droppable(pair).values()}
        # Saving a view of all of an input holds that input.
        roots = {view_root(n): n for n in pair.offered if view_root(n).op == "placeholder"}
        self.always_held |= {root for root, view in roots.items() if _size(view) >= _size(root)}
        self._free = self.always_held | (self._own & {*shared})

    def needs_copy(self, node: Node) -> bool:
        """Whether it is an input that the caller is free to change before backward."""
        is_input = node.op == "placeholder" and tensor_of(node) is not None
        is_safe = node in self._free or (node in self._own and node not in self._mutated)
        return is_input and not is_safe

    def choose(self, needed: Sequence[Node], kept: Collection[Node] = ()) -> list[Node] | None:
        """The values to keep, so that `needed` can be had. Those in `kept` are paid for."""
        # Once it is settled which scores are kept, a statistic may not be kept without them.
        tied = {n for statistics in self._ties.values() for n in statistics if kept}

        def costs(node: Node) -> Costs:
            found = self._costs(node, node in kept)
            return found._replace(save=None) if found.save and node in tied else found

        cut = cheapest_cut(needed, costs)
        return cut and cut.saved

    def _costs(self, node: Node, is_kept: bool) -> Costs:
        pair, tensor = self._pair, tensor_of(node)
        if is_kept or node in self._free or isinstance(value_of(node), torch.SymInt):
            return Costs(0, None)
        save: int | None = BYTES_PASSED_PER_BYTE_KEPT * _size(node) + 1
        if tensor is None or node.op == "get_attr":
            save = None
        elif node in pair.offered or node in self._own:
            save = save and save * 9 // 10  # The first level holds no more for it.
        elif node.op == "placeholder":
            has_offset = not _torch.statically_known_true(tensor.storage_offset() == 0)
            save = None if has_offset or not is_dense_in(tensor, memory_order(tensor)) else save
        elif is_view(node) or pair.is_callers(node):
            save = None
        if not is_repeatable(node):
            return Costs(save, None)
        price = bytes_passed_over(node) * bool(_time(node))
        return Costs(save, price, operands_to_repeat(node), self._ties.get(node, ()))


class _Rung(NamedTuple):
    kept: frozenset[int]
    nbytes: int
    time: int


def rungs(pair: Rejoined, ties: Ties, anchors: Collection[Node]) -> list[frozenset[int]]:
    """The places that each level drops. No mix of two levels is faster than one between them."""
    optional = {place: node for place, node in droppable(pair).items() if node not in anchors}
    needed, everything = pair.needed(), frozenset(optional)

    def best(least: frozenset[int], most: frozenset[int], per_byte: int) -> _Rung:
        def costs(node: Node) -> Costs:
            place = pair.offered.get(node)
            if place is not None and (place not in optional or place in least):
                return Costs(0, None)
            save = per_byte * _size(node) + 1 if place in most else None
            compute = _time(node) if is_repeatable(node) else None
            return Costs(save, compute, operands_to_repeat(node), ties.get(node, ()))

        cut = cheapest_cut(needed, costs)
        assert cut is not None
        kept = least | ({pair.offered[node] for node in cut.saved} & most)
        return _Rung(kept, sum(_size(optional[i]) for i in kept), sum(map(_time, cut.computed)))

    if not optional:
        return [frozenset()]
    found = [best(everything, everything, 0), best(frozenset(), frozenset(), 0)]
    step, gaps = LEAST_STEP * found[0].nbytes, [(found[0], found[1])]
    while gaps and len(found) < 2 + MOST_LEVELS_BETWEEN:
        upper, lower = gaps.pop(0)
        # At the price that makes the two equal, the cheapest cut is the one farthest below them.
        per_byte = max(0, lower.time - upper.time) // max(1, upper.nbytes - lower.nbytes)
        middle = best(lower.kept, upper.kept, per_byte)
        if lower.nbytes < middle.nbytes < upper.nbytes:
            if min(upper.nbytes - middle.nbytes, middle.nbytes - lower.nbytes) >= step:
                found.append(middle)
            halves = (upper, middle), (middle, lower)
            gaps += [(high, low) for high, low in halves if high.nbytes - low.nbytes >= 2 * step]
    return [everything - rung.kept for rung in sorted(found, key=lambda rung: -rung.nbytes)]


def _time(node: Node) -> int:
    return work(node.all_input_nodes[0] if random_state_of(node) else node)


def _size(node: Node) -> int:
    return nbytes(value_of(node)) if tensor_of(node) is not None else 0
