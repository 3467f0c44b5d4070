"""Plans and their prices, as plain data. Nothing here knows a graph or a tensor."""

import enum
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
    offloads: str = "nothing"  # What waits on the host: that, its "input", or "all" that it keeps.
    is_prefetched: bool = False  # Whether that comes back during a later segment's backward.


class Cost(NamedTuple):
    """Of one option. Its two peaks include the bytes that it holds between them."""

    held: int
    forward: int
    backward: int
    time: int


class Offload(enum.IntEnum):
    """How much of what a segment keeps waits on the host."""

    NOTHING = 0
    INPUT = 1
    ALL = 2


class Choice(NamedTuple):
    option: int = 0
    drops_input: bool = False
    offloads: Offload = Offload.NOTHING
    overlaps: bool = False  # Whether the copy to the host runs beside the next segment's forward.
    is_prefetched: bool = False  # Whether the copy back runs beside a later segment's backward.


class Bus(NamedTuple):
    """The time of a copy between the device and the host."""

    per_byte: int
    per_copy: int  # No compute hides this.


class Host(NamedTuple):
    """The pinned memory that a step may fill."""

    limit: int = 0
    is_sparing: bool = False  # Whether to use as little of it as lets the step fit.


NO_HOST = Host()


class SegmentCosts(NamedTuple):
    """All that the solver knows of a segment at its place in a step."""

    options: tuple[Cost, ...]
    # What else is alive during its forward and its backward, whatever is chosen.
    beside_forward: int = 0
    beside_backward: int = 0
    input_bytes: int = 0  # Of the inputs that the segment before can recompute.
    input_cost: Cost = Cost(0, 0, 0, 0)  # Of doing so. Only its backward and its time count.
    chosen: Choice | None = None  # Once forward has run, what has been dropped stays dropped.
    forward_time: int = 0  # With none, no copy can run beside either of its halves.
    # The bytes that it could offload: of its inputs, and for each option of what else it keeps.
    offloadable_input: int = 0
    offloadable: tuple[int, ...] = ()
    bus: Bus | None = None  # Without one it offloads nothing.


class Schedule(NamedTuple):
    """A choice for each segment of a step, with the peaks of its forward and its backward."""

    choices: tuple[Choice, ...]
    forward: tuple[int, ...]
    backward: tuple[int, ...]
    time: int
    offloaded: tuple[int, ...] = ()  # Each segment's bytes on the host.
    hidden_share: float = 0  # Of the time of copying, what runs beside compute.

    @property
    def host_bytes(self) -> int:
        return sum(self.offloaded)

    @property
    def peak(self) -> int:
        return max(self.forward + self.backward, default=0)

    @property
    def peak_at(self) -> tuple[bool, int]:
        """Whether it is in forward, and the segment."""
        is_forward = self.peak not in self.backward
        return is_forward, (self.forward if is_forward else self.backward).index(self.peak)
