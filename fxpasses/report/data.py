"""The records that a report is made of."""

from dataclasses import dataclass, field

from ..pipeline import Remark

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


@dataclass(frozen=True)
class Snapshot:
    """A graph on both sides of a pass that changed it."""

    pass_name: str
    stage: str
    before: str
    after: str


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
