"""From the plan that saves least to one that also peaks low."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch.fx import Node

from .. import _torch
from ..graph.nodes import nbytes, tensor_of, value_of
from ..graph.rounding import Ties
from ..graph.storage import readers_of, view_root
from .costs import MATMULS, packet_of
from .live_bytes import NEGLIGIBLE_BYTES, Estimate, estimate
from .operators import feeds_only_pointwise
from .ownership import Ownership
from .plan import Joint, Plan, plan_for
from .step import planned_step

MOST_CHANGES = 8
# A wait costs one more pass over a tensor, so it has to take this share off the peak.
LEAST_GAIN_OF_A_WAIT = 0.01


class _Choice(NamedTuple):
    rebuilt: frozenset[Node]
    waits: Mapping[Node, Node]
    price: int = 0  # By how much the change that led here has to lower the peak.


def with_lower_peak(
    joint: Joint, rebuilt: frozenset[Node], ownership: Ownership, limit: Estimate, ties: Ties
) -> tuple[Plan, Estimate]:
    """Make the change that gains most, until none pays. While over `limit`, any gain pays."""

    def judged(choice: _Choice) -> tuple[_Choice, Plan, Estimate]:
        plan = plan_for(joint, choice.rebuilt, ownership, choice.waits)
        return choice, plan, estimate(planned_step(plan))

    tied = rebuilt & {statistic for node in rebuilt for statistic in ties.get(node, ())}
    choice, plan, best = judged(_Choice(rebuilt, {}))
    for _ in range(MOST_CHANGES):
        is_over = best.exceeds(limit)
        changes = _changes(choice, best, joint, ownership, is_over)
        trials = [judged(other) for other in changes if other.rebuilt >= tied]
        paying = [t for t in trials if t[2].peak + (0 if is_over else t[0].price) < best.peak]
        if not paying:
            break
        choice, plan, best = min(paying, key=lambda trial: trial[2].peak + trial[0].price)
    return plan, best


def _changes(
    choice: _Choice, live: Estimate, joint: Joint, ownership: Ownership, tries_all: bool
) -> Iterator[_Choice]:
    """Each does something about a rebuilt tensor that is alive at the peak."""
    alive = [
        node for node in live.at_peak if node in choice.rebuilt and tensor_of(node) is not None
    ]
    savable = [n for n in alive if "recompute" not in n.meta and not ownership.must_rebuild(n)]
    # The last ones to be rebuilt are those that a chain was rebuilt for.
    for node in savable[-MOST_CHANGES:] if tries_all else savable[2:][-3:]:
        yield _Choice(choice.rebuilt - {node}, choice.waits, nbytes(value_of(node)))
    price = max(NEGLIGIBLE_BYTES, int(LEAST_GAIN_OF_A_WAIT * live.peak))
    for node in alive:
        for waiting, first in _waits_for_readers_of(node, joint):
            if nbytes(value_of(node)) > price and not {waiting, first} & choice.waits.keys():
                yield _Choice(choice.rebuilt, {**choice.waits, waiting: first}, price)


def _waits_for_readers_of(rebuilt: Node, joint: Joint) -> Iterator[tuple[Node, Node]]:
    """A layer's two gradients, of which the weight's reads `rebuilt` and then lets it go.

    Left alone, Inductor rebuilds it in the loop that follows the input's gradient, so that the two
    are alive together.
    """

    def products(node: Node) -> list[Node]:
        return [n for n in readers_of(node) if n in joint.backward and packet_of(n) in MATMULS]

    for first in products(rebuilt):
        gradients = [root for n in first.all_input_nodes if (root := view_root(n)) is not rebuilt]
        if len(gradients) == 1 and _torch.statically_known_true(value_of(first).numel() > 0):
            for other in products(gradients[0]):
                if other < first and feeds_only_pointwise(other):
                    yield other, first
