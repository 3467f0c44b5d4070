"""The ways in which one segment can run under a budget, and their bytes at any sizes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import GraphModule

from ..graph.nodes import example_sizes
from ..graph.storage import tensors_in
from .allocation import Life, totals_of
from .device import allocated
from .kernel_copies import copies_of
from .operators import scratch_of
from .schedule import Option

# What a peak may be short by, as shares of what comes and goes within the half. Generated code
# shows all but what a library takes for itself.
MARGIN_OF_MODEL, MARGIN_OF_CODE = 0.1, 0.03

# Bytes at the sizes that are being assumed, and the turns through which they count.
Amount = tuple[Callable[[], int], range]


class Profile:
    """Memory over the turns of one half. Inductor fixes their order for the example's sizes."""

    def __init__(self, lives: Sequence[Life]) -> None:
        self._lives = [life for life in lives if life.nbytes]
        self._turns = max((life.turns.stop for life in lives), default=1)
        tensors = [next(iter(tensors_in([life.node])), None) for life in self._lives]
        self._shapes = [() if tensor is None else tuple(tensor.shape) for tensor in tensors]
        self._elements = [max(1, math.prod(example_sizes(shape))) for shape in self._shapes]
        self._devices = [torch.device("cpu") if t is None else t.device for t in tensors]
        self.is_settled = self._has_traced_strides = False
        self._changes: Sequence[Amount] | None = None

    def settle(self, changes: Sequence[Amount] | None, *, has_traced_strides: bool = False) -> None:
        """`changes` are what the generated code does to the bytes at the start, if it tells."""
        self.is_settled, self._changes = True, changes
        self._has_traced_strides = has_traced_strides

    def peak(self) -> int:
        """At the sizes that are being assumed."""
        totals = self.totals()
        if self._changes is None:
            return max(totals)
        length = 1 + max((turns.start for _, turns in self._changes), default=0)
        return totals[0] + max(totals_of(((size(), at) for size, at in self._changes), length))

    def bound(self, held: int = 0) -> int:
        """The peak with its margin. A form that is yet to be compiled has the benefit of doubt."""
        margin = MARGIN_OF_MODEL if self.is_settled and self._changes is None else MARGIN_OF_CODE
        return (peak := self.peak()) + int(margin * max(0, peak - held))

    def totals(self) -> list[int]:
        """Turn by turn, as the model has them."""
        return self._totals(self._resized())

    def at_peak(self) -> list[Life]:
        lives = self._resized()
        totals = self._totals(lives)
        turn = totals.index(max(totals))
        return [life for life in lives if turn in life.turns]

    def _totals(self, lives: Sequence[Life]) -> list[int]:
        return totals_of(((life.nbytes, life.turns) for life in lives), self._turns)

    def _resized(self) -> list[Life]:
        lives, facts = [], (self._shapes, self._elements, self._devices)
        for life, shape, elements, device in zip(self._lives, *facts, strict=True):
            size = life.nbytes * math.prod(example_sizes(shape)) // elements
            if life.is_scratch:
                size = scratch_of(life.node) + self._has_traced_strides * copies_of(life.node)
            lives.append(life._replace(nbytes=allocated(size, device)))
        return lives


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
    # The name of each one's storage. The first is the ticket. With none, there is no backward.
    saved: Sequence[str] = ()
    # By their indices among the traced graph's: the inputs with their places, and the outputs.
    # One that must not be made again, such as a view of an input, has the place -1.
    saved_inputs: dict[int, list[int]] = field(default_factory=dict)
    saved_outputs: frozenset[int] = frozenset()
    remaking: Remaking | None = None

    # Compiles the forms that a pick needs. Returns whether any profile was not yet settled.
    prepare: Callable[[int, bool], bool] = lambda level, remakes: False

    @property
    def num_saved(self) -> int:
        return len(self.saved)

    def profiles(self) -> list[Profile]:
        found = [self.forward, self.remaking.profile if self.remaking else None]
        found += [half for level in self.levels for half in (level.backward, level.lean_forward)]
        return [profile for profile in found if profile is not None]

    def options(self) -> tuple[Option, ...]:
        options, whole = [], self.forward
        for level in self.levels:
            held = level.held.peak()
            forward = min(half.bound(held) for half in (whole, level.lean_forward) if half)
            options.append(Option(held, forward, level.backward.bound(held), level.time))
        return tuple(options)


# That of a graph which computes nothing.
EMPTY = Menu(Profile(()), [Level(frozenset(), False, Profile(()), Profile(()), 0)])
