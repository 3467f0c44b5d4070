"""The records that a report is made of."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Remark:
    """One rewrite that a pass made or declined."""

    pass_name: str
    applied: bool
    reason: str
    source: str  # "file.py:12", or empty if the graph does not say
    module: str  # as in `named_modules`
    node: str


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
