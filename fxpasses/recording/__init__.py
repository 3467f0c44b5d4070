"""Turning graphs into the records of a report."""

from .recorder import Recorder
from .usage import saved_in_unsplit

__all__ = ["Recorder", "saved_in_unsplit"]
