"""Plans and their prices, as plain data. Nothing here knows a graph or a tensor."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class SegmentPlan:
    """One way to run a segment. Values go by the names of their nodes."""

    recomputed: frozenset[str] = frozenset()  # Backward computes what it needs of these.
    strategies: tuple[str, ...] = ()  # Those that rewrite its forward and backward, in order.
    # A step of backward, and the one that has to finish before its result is read.
    waits: tuple[tuple[str, ...], ...] = ()
    drops_input: bool = False  # If so, the segment before runs once more to compute it.


class Cost(NamedTuple):
    """Of one option. Its two peaks include the bytes that it holds between them."""

    held: int
    forward: int
    backward: int
    time: int


class Choice(NamedTuple):
    option: int = 0
    drops_input: bool = False


class SegmentCosts(NamedTuple):
    """All that the solver knows of a segment at its place in a step."""

    options: tuple[Cost, ...]
    # What else is alive during its forward and its backward, whatever is chosen.
    beside_forward: int = 0
    beside_backward: int = 0
    input_bytes: int = 0  # Of the inputs that the segment before can recompute.
    input_cost: Cost = Cost(0, 0, 0, 0)  # Of doing so. Only its backward and its time count.
    chosen: Choice | None = None  # Once forward has run, what has been dropped stays dropped.


class Schedule(NamedTuple):
    """A choice for each segment of a step, with the peaks of its forward and its backward."""

    choices: tuple[Choice, ...]
    forward: tuple[int, ...]
    backward: tuple[int, ...]
    time: int

    @property
    def peak(self) -> int:
        return max(self.forward + self.backward, default=0)

    @property
    def peak_at(self) -> tuple[bool, int]:
        """Whether it is in forward, and the segment."""
        is_forward = self.peak not in self.backward
        return is_forward, (self.forward if is_forward else self.backward).index(self.peak)
