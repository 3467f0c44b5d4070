"""The live bytes of a step whose segments hand their gradients over, judged from Dynamo's graph.

Cuts are chosen before anything is traced, so this is the model's coarsest form: a step holds the
results of its costly operators, and the weights' gradients that are not yet in `.grad`.
"""

import bisect
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence

from torch.fx import Node

from .. import _torch
from ..graph.nodes import reachable
from ..graph.values import bytes_of, requires_grad
from ..ops.registry import PRODUCTS, SAVING_NOTHING, is_custom, op_name
from .lifetimes import totals_of


class CoarsePeak:
    """Steps and cuts go by their positions."""

    def __init__(self, steps: Sequence[Node]) -> None:
        self.held = [0, *itertools.accumulate(made_by([node]) for node in steps)]
        # Where the weight is frozen, backward may need no more than a mask.
        trained = (step for step in steps if any(map(_is_trained_weight, step.all_input_nodes)))
        self.surely_held = made_by(trained)
        uses: dict[Node, list[int]] = defaultdict(list)
        for position, step in enumerate(steps):
            for node in filter(_is_trained_weight, step.all_input_nodes):
                uses[node] += [position] if requires_grad(step) else []
        # A gradient exists from the backward of its last use, and is whole after that of its first.
        self.weights = [(found, bytes_of(node)) for node, found in uses.items() if found]

    def gradient_bytes(self, start: int, stop: int) -> int:
        return sum(size for uses, size in self.weights if start <= uses[0] < stop)

    def summed_twice(self, start: int, stop: int) -> int:
        """What cutting these steps off adds to the gradients of weights that others use too.

        Autograd holds all their parts beside the totals. A whole graph adds them one by one.
        """
        inside = ((size, [start <= use < stop for use in uses]) for uses, size in self.weights)
        sizes = [size for size, flags in inside if any(flags) and not all(flags)]
        return sum(sizes) - max(sizes, default=0)

    def live(self, cuts: Sequence[int]) -> list[int]:
        """The bytes during each step's backward, when gradients accumulate. `cuts` are sorted."""
        starts = [0, *cuts]
        gradients = (
            (size, range(starts[bisect.bisect_right(starts, uses[0]) - 1], uses[-1] + 1))
            for uses, size in self.weights
        )
        return list(map(operator.add, self.held[1:], totals_of(gradients, len(self.held))))


def made_by(steps: Iterable[Node]) -> int:
    return sum(bytes_of(node) for node in steps if _is_costly(node))


def is_saved_anyway(node: Node) -> bool:
    """Whether `node` stands for a costly result that nothing else has saved.

    Backward could recompute any other value, which it cannot do across a cut.
    """

    def sources(step: Node) -> list[Node]:
        return [n for n in step.all_input_nodes if len(n.users) == 1 and _saves_nothing(step)]

    return any(map(_is_costly, reachable([node], sources)))


def _saves_nothing(node: Node) -> bool:
    name, trained = op_name(node), sum(map(requires_grad, node.all_input_nodes))
    is_frozen_norm = name == "batch_norm" and node.args[5:6] == (False,)
    is_scaled = is_frozen_norm or name in ("mul", "div", "truediv")
    return node in SAVING_NOTHING or (is_scaled and trained == 1)


def _is_costly(node: Node) -> bool:
    return node in PRODUCTS or is_custom(node) or op_name(node) == "embedding"


def _is_trained_weight(node: Node) -> bool:
    return _torch.dynamo.is_weight(node) and requires_grad(node)
