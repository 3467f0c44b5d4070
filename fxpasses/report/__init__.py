"""What the passes did and what backward keeps: the data, then one file a renderer."""

from .data import GraphReport, Remark, SavedTensor, Share, Snapshot, StepPlan, Timeline, Tradeoff
from .report import Report

__all__ = [
    "GraphReport",
    "Remark",
    "Report",
    "SavedTensor",
    "Share",
    "Snapshot",
    "StepPlan",
    "Timeline",
    "Tradeoff",
]
