"""The records that a report is made of."""

from dataclasses import dataclass, field

from ..passes.infra import Remark
from ..plan import SegmentPlan

KEPT = "kept"


@dataclass(frozen=True)
class SavedTensor:
    """One activation that forward keeps for backward."""

    node: str
    shape: str  # such as "[s0, 64]"
    example_shape: tuple[int, ...]
    dtype: str
    nbytes: int
    needed_by: str
    source: str
    module: str
    # Without the passes: `KEPT`, or what became of it. With them: why it stays.
    fate: str = ""


@dataclass(frozen=True)
class Timeline:
    """An estimate of the bytes alive at evenly spaced points of each half of a step."""

    forward: tuple[int, ...] = ()
    backward: tuple[int, ...] = ()

    @property
    def is_whole(self) -> bool:
        return bool(self.forward and self.backward)


@dataclass(frozen=True)
class Snapshot:
    """A graph on both sides of a pass that changed it."""

    pass_name: str
    stage: str
    before: str
    after: str


@dataclass(frozen=True)
class Tradeoff:
    """One way to run a step."""

    peak_bytes: int
    time: float  # Estimated, as a ratio to the fastest way.


@dataclass(frozen=True)
class Share:
    """Tensors of one kind that are alive at a peak."""

    text: str
    nbytes: int


@dataclass(frozen=True)
class HostPlan:
    """What a step offloads."""

    limit: int = 0  # In bytes, and 0 without a host budget.
    peak_bytes: int = 0
    hidden_share: float = 0.0  # Of the time of copying, what is estimated to run beside compute.
    live: Timeline = Timeline()


@dataclass(frozen=True)
class StepPlan:
    """What a budget does to the step that ends with this graph."""

    limit: int = 0  # In bytes, and 0 without a budget.
    chosen: Tradeoff = Tradeoff(0, 1.0)  # The lowest, if none fits.
    tradeoffs: tuple[Tradeoff, ...] = ()  # Lowest first.
    means: str = ""
    at_peak: tuple[Share, ...] = ()
    live: Timeline = Timeline()
    segments: tuple[SegmentPlan, ...] = ()  # In the order in which they run forward.
    host: HostPlan = HostPlan()

    @property
    def fits(self) -> bool:
        return self.chosen.peak_bytes <= self.limit


@dataclass
class GraphReport:
    """Everything known about one graph."""

    label: str
    remarks: list[Remark] = field(default_factory=list)
    saved_before: list[SavedTensor] = field(default_factory=list)
    saved_after: list[SavedTensor] = field(default_factory=list)
    snapshots: list[Snapshot] = field(default_factory=list)
    # Copies of weights and inputs: private ones, and those that Inductor lays out channels-last.
    copies_before: list[SavedTensor] = field(default_factory=list)
    copies_after: list[SavedTensor] = field(default_factory=list)
    live_before: Timeline = Timeline()
    live_after: Timeline = Timeline()
    plan: StepPlan = StepPlan()

    @property
    def held_before(self) -> list[SavedTensor]:
        return self.saved_before + self.copies_before

    @property
    def held_after(self) -> list[SavedTensor]:
        return self.saved_after + self.copies_after
