"""Watching a pipeline, and making the records of a report. Compiling never depends on it."""

from .journal import Journal
from .pass_log import PassLog
from .places import Places
from .recorder import Recorder
from .usage import saved_in_unsplit

__all__ = ["Journal", "PassLog", "Places", "Recorder", "saved_in_unsplit"]
