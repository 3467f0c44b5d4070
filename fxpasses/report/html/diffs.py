"""What each pass changed in each graph, within a budget that keeps the page small."""

import difflib
from typing import NamedTuple

from ..data import GraphReport, Snapshot

MOST_CHARACTERS = 1_500_000
LONGEST_LINE = 400
KINDS = {"+": "added", "-": "removed", "@": "gap", " ": "same"}


class Diff(NamedTuple):
    graph: int
    snapshot: Snapshot
    lines: list[tuple[str, str]]  # Each a kind and its text.
    added: int
    removed: int
    left_out: int


def diffs(graphs: list[GraphReport]) -> list[Diff]:
    snapshots = [(n, s) for n, graph in enumerate(graphs, 1) for s in graph.snapshots]
    return [_diff(n, snapshot, MOST_CHARACTERS // len(snapshots)) for n, snapshot in snapshots]


def _diff(graph: int, snapshot: Snapshot, room: int) -> Diff:
    sides = snapshot.before.split("\n"), snapshot.after.split("\n")
    changes = list(difflib.unified_diff(*sides, n=2, lineterm=""))[2:]
    lines = []
    for line in changes:
        text = line if len(line) <= LONGEST_LINE else line[:LONGEST_LINE] + " …"
        room -= len(text) + len('<span class="removed"></span>')
        if room < 0:
            break
        lines.append((KINDS[line[0]], text))
    added, removed = (sum(line[0] == sign for line in changes) for sign in "+-")
    return Diff(graph, snapshot, lines, added, removed, len(changes) - len(lines))
