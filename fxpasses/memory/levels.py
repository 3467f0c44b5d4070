"""The ways in which one segment can run under a budget, and their bytes at any sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch.fx import GraphModule

from .. import _torch
from ..graph.nodes import example_sizes
from ..graph.storage import tensors_in
from .allocation import Life, totals_of
from .operators import scratch_of
from .schedule import Option

# The model's peak is short by at most this share of what comes and goes within a half.
MARGIN = 0.1


class Profile:
    """Memory over the turns of one half. Inductor fixes their order for the example's sizes."""

    def __init__(self, lives: Sequence[Life]) -> None:
        self._lives = [life for life in lives if life.nbytes]
        self._turns = max((life.turns.stop for life in lives), default=1)
        tensors = (tensors_in([life.node])[:1] for life in self._lives)
        self._shapes = [tuple(found[0].shape) if found else () for found in tensors]
        self._elements = [max(1, math.prod(example_sizes(shape))) for shape in self._shapes]

    def peak(self) -> int:
        """At the sizes that are being assumed."""
        return max(self._totals(self._resized()))

    def at_peak(self) -> list[Life]:
        lives = self._resized()
        totals = self._totals(lives)
        return [life for life in lives if totals.index(max(totals)) in life.turns]

    def _totals(self, lives: Sequence[Life]) -> list[int]:
        return totals_of(((life.nbytes, life.turns) for life in lives), self._turns)

    def _resized(self) -> list[Life]:
        return [
            life._replace(
                nbytes=scratch_of(life.node)
                if life.is_scratch
                else life.nbytes * math.prod(map(_torch.sizes.example_size, shape)) // elements
            )
            for life, shape, elements in zip(self._lives, self._shapes, self._elements, strict=True)
        ]


@dataclass
class Level:
    """Saved tensors go by their places among all that forward hands to backward."""

    dropped: frozenset[int]  # Backward makes again what it needs of these.
    is_chunked: bool  # Whether wide rows are then made a chunk at a time.
    held: Profile
    backward: Profile
    time: int  # Of both halves.
    # Of a forward that does not return the dropped ones, if that one is worth compiling.
    lean_forward: Profile | None = None
    dropped_names: frozenset[str] = frozenset()


@dataclass
class Remaking:
    """Making some of the segment's outputs again, from what every level keeps."""

    graph_module: GraphModule
    places: Sequence[int]  # Of its inputs.
    outputs: Sequence[int]  # Their indices among the traced graph's.
    profile: Profile
    time: int


@dataclass
class Menu:
    """Each level keeps a part of what the one before keeps, so it can be taken after forward."""

    forward: Profile
    levels: list[Level]
    num_saved: int = 0  # The first is the ticket. With none, the segment has no backward.
    # By their indices among the traced graph's: the inputs with their places, and the outputs.
    # A view of an input has the place -1.
    saved_inputs: dict[int, list[int]] = field(default_factory=dict)
    saved_outputs: frozenset[int] = frozenset()
    remaking: Remaking | None = None

    def options(self) -> tuple[Option, ...]:
        options = []
        for level in self.levels:
            held, forward = level.held.peak(), (level.lean_forward or self.forward).peak()
            peaks = (with_margin(peak, held) for peak in (forward, level.backward.peak()))
            options.append(Option(held, *peaks, level.time))  # type: ignore[call-arg]
        return tuple(options)


# That of a graph which computes nothing.
EMPTY = Menu(Profile(()), [Level(frozenset(), False, Profile(()), Profile(()), 0)])


def with_margin(peak: int, held: int = 0) -> int:
    return peak + int(MARGIN * max(0, peak - held))
