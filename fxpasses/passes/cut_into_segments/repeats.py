"""Finding the stretch of a sequence that most repeats itself."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple


class Run(NamedTuple):
    """From `start` to `stop`, each item equals the one `period` later."""

    start: int
    stop: int
    period: int

    @property
    def repeated(self) -> int:
        """How many items are in whole periods after the first."""
        return ((self.stop - self.start) // self.period - 1) * self.period


def longest_run(items: Sequence[int], start: int, stop: int) -> Run | None:
    last_seen: dict[int, int] = {}
    periods = set()
    # Nearly every block has an item that occurs only once in it.
    for position in range(start, stop):
        if items[position] in last_seen:
            periods.add(position - last_seen[items[position]])
        last_seen[items[position]] = position
    runs = []
    for period in sorted(periods):
        position = start
        matches = map(int.__eq__, items[start:stop], items[start + period : stop])
        for is_equal, found in itertools.groupby(matches):
            length = len(list(found))
            if is_equal and length >= period:
                runs.append(Run(position, position + length + period, period))
            position += length
    return max(runs, key=lambda run: run.repeated, default=None)
