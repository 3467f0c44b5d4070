"""Watching a pipeline, and making the records of a report. Compiling never depends on it."""

from .pass_log import PassLog
from .places import Places
from .recorder import Recorder
from .stored import StoredReport
from .usage import saved_in_unsplit

__all__ = ["PassLog", "Places", "Recorder", "StoredReport", "saved_in_unsplit"]
