"""Reports for a terminal."""

import shutil
import sys
import textwrap
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ..planning.budget import format_bytes
from . import folding
from .data import GraphReport
from .folding import TensorGroup
from .summary import headline, offloading, plan_of, verdict

SCREEN = (120, 40)  # Columns and lines, where there is no terminal.
SMALLEST_SCREEN = (80, 24)
MOST_GRAPH_LINES = 3
FEWEST_ROWS = 8
NARROWEST = 9
LONGEST_BAR = 40
SMALLEST_SHARE = 0.002  # Of all bytes, for a row to be worth a line of a crowded screen.
ENOUGH_SHARE = 0.9  # If the rows that fit have fewer of the bytes, unequal sizes fold too.
HINT = "Folded to fit. Every row is in a report saved as .html or .txt."
VERBS = {True: "made", False: "declined"}

Row = Sequence[str]


class Cut(NamedTuple):
    """How a column gives way. A larger `claim` keeps it wider than the others."""

    claim: int
    keeps_end: bool


MODULE, SOURCE, OPERATOR = Cut(4, True), Cut(5, True), Cut(2, False)


def render(graphs: list[GraphReport], *, full: bool = False, with_graphs: bool = False) -> str:
    lines = _everything(graphs)
    if not full:
        on_terminal = sys.stdout is not None and sys.stdout.isatty()
        screen = shutil.get_terminal_size(SCREEN) if on_terminal else SCREEN
        width, height = map(max, screen, SMALLEST_SCREEN)
        if len(lines) >= height or (on_terminal and max(map(len, lines)) > width):
            lines = _one_screen(graphs, width, height - 1)  # The prompt needs a line too.
    for number, graph in enumerate(graphs if with_graphs else (), 1):
        for snapshot in graph.snapshots:
            title = f"{snapshot.pass_name} ({snapshot.stage}, graph {number}):"
            lines += ["", f"Before {title}", *snapshot.before.split("\n")]
            lines += ["", f"After {title}", *snapshot.after.split("\n")]
    return "\n".join(map(_printable, lines))


def _everything(graphs: list[GraphReport]) -> list[str]:
    groups = folding.tensor_groups(graphs, across_shapes=False)
    tensors = _tensor_lines(groups, [len(group.rows) for group in groups], len(graphs) > 1, None)
    remarks = [
        (str(r.times), r.pass_name, VERBS[r.applied], r.source, r.module, r.graphs, r.reason)
        for r in folding.remark_rows(graphs, across_places=False)
    ]
    headers = ("count", "pass", "rewrite", "source", "module", "graph", "reason")
    table = _table([headers, *remarks], right=[0], omit=[] if len(graphs) > 1 else [5])
    top = headline(graphs) + _graph_lines(graphs)
    return _paragraphs(top, _plan_lines(graphs, full=True), tensors, table if remarks else [])


def _one_screen(graphs: list[GraphReport], width: int, height: int) -> list[str]:
    top = [
        line
        for text in headline(graphs)
        for line in (text.replace(". ", ".\n", 1).splitlines() if len(text) > width else [text])
    ]
    top += _at_most(_graph_lines(graphs), MOST_GRAPH_LINES)
    top = _paragraphs(top, _plan_lines(graphs, full=False)[: height - len(top) - FEWEST_ROWS])
    room = height - len(top) - 3  # Two empty lines and the hint.
    groups = folding.tensor_groups(graphs, across_shapes=False)
    remarks = _remark_lines(graphs, width, room // 3)
    room -= len(remarks)
    shown = [len(group.rows) for group in groups]
    if 1 + len(groups) + sum(shown) > room:
        shown = _share(groups, room - 2)
    listed = sum(r.nbytes for g, n in zip(groups, shown, strict=True) for r in g.rows[:n])
    if listed < ENOUGH_SHARE * sum(group.nbytes for group in groups):
        groups = folding.tensor_groups(graphs, across_shapes=True)
        shown = _share(groups, room - 2)
    tensors = _tensor_lines(groups, shown, len(graphs) > 1, width)
    lines = [*_paragraphs(top, tensors, remarks), HINT]
    return [line if len(line) <= width else line[: width - 2] + ".." for line in lines]


def _plan_lines(graphs: list[GraphReport], *, full: bool) -> list[str]:
    plan = plan_of(graphs)
    if plan is None:
        return []
    highest = max((each.peak_bytes for each in plan.tradeoffs), default=0) or 1
    rows: list[Row] = [("      peak", "time", "")]
    for each in plan.tradeoffs:
        bar = "#" * max(1, round(LONGEST_BAR * each.peak_bytes / highest))
        mark = " <- chosen" if each == plan.chosen and plan.fits else ""
        rows.append((format_bytes(each.peak_bytes), f"{each.time:.2f}", bar + mark))
    curve = _table(rows, right=[0, 1])
    shares = ["At that peak:"]
    shares += [f"{format_bytes(share.nbytes):>10}  {share.text}" for share in plan.at_peak]
    rest = (curve + shares if full else curve) if plan.fits else shares + curve
    return [verdict(plan), *filter(None, [offloading(plan)]), plan.means, *rest]


def _paragraphs(*blocks: list[str]) -> list[str]:
    return [line for block in blocks if block for line in ("", *block)][1:]


def _at_most(lines: list[str], count: int) -> list[str]:
    if len(lines) <= count:
        return lines
    return [*lines[: count - 1], f"... and {len(lines) - count + 1} more"]


def _graph_lines(graphs: list[GraphReport]) -> list[str]:
    by_label: dict[str, list[int]] = {}
    for number, graph in enumerate(graphs, 1):
        by_label.setdefault(graph.label, []).append(number)
    return [f"Graph {folding.numbers(found)}: {label}" for label, found in by_label.items()]


def _remark_lines(graphs: list[GraphReport], width: int, room: int) -> list[str]:
    """Declined rewrites first: the table of tensors already tells of those that were made."""
    rows = sorted(folding.remark_rows(graphs, across_places=True), key=lambda row: row.applied)
    cells: list[Row] = [(str(r.times), r.pass_name, VERBS[r.applied], r.source) for r in rows]
    starts = _table(cells, right=[0], width=width * 3 // 5, cuts={3: SOURCE})
    indent = max(map(len, starts), default=0) + 2
    lines = [start.ljust(indent) + row.reason for start, row in zip(starts, rows, strict=True)]
    wrapper = textwrap.TextWrapper(width, subsequent_indent=" " * min(indent, width * 3 // 4))
    wrapped = [part for line in lines for part in wrapper.wrap(line)]
    return wrapped if len(wrapped) <= room else _at_most(lines, room)


def _share(groups: list[TensorGroup], room: int) -> list[int]:
    """How many rows of each group fit, largest first. A group's heading takes a line too."""
    shown = [0] * len(groups)
    rows = [(row.nbytes, i) for i, group in enumerate(groups) for row in group.rows]
    smallest = SMALLEST_SHARE * sum(size for size, _ in rows)
    for place, (size, i) in enumerate(sorted(rows, key=lambda row: -row[0])):
        cost = 1 if shown[i] else 2
        if cost <= room and (size >= smallest or place < FEWEST_ROWS):
            shown[i], room = shown[i] + 1, room - cost
    return shown


def _tensor_lines(
    groups: list[TensorGroup], shown: list[int], with_graph: bool, width: int | None
) -> list[str]:
    if not groups:
        return []
    listed = [(group, count) for group, count in zip(groups, shown, strict=True) if count]
    chosen = (row for group, count in listed for row in group.rows[:count])
    rows = [(format_bytes(row.nbytes), str(row.tensors), *row[2:]) for row in chosen]
    headers = ("     bytes", "count", "tensor", "module", "source", "needed by", "graph")
    omit = [] if with_graph else [6]
    cuts = {3: MODULE, 4: SOURCE, 5: OPERATOR}
    table = iter(_table([headers, *rows], right=[0, 1], omit=omit, width=width, cuts=cuts))
    lines = [next(table)]
    for group, count in listed:
        cut = f" (largest {count} of {len(group.rows)} rows)" if count < len(group.rows) else ""
        title = f"{'Saved' if group.is_saved else 'No longer saved'}, {format_bytes(group.nbytes)}"
        lines.append(f"{title}: {group.fate}{cut}" if group.fate else title + cut)
        lines += [next(table) for _ in range(count)]
    rest = [group for group, count in zip(groups, shown, strict=True) if not count]
    if rest:
        sizes = (sum(g.nbytes for g in rest if g.is_saved is flag) for flag in (True, False))
        lines.append("Not listed: {} saved, {} no longer saved".format(*map(format_bytes, sizes)))
    return lines


def _table(
    rows: list[Row],
    *,
    right: Collection[int],
    omit: Collection[int] = (),
    width: int | None = None,
    cuts: Mapping[int, Cut] | None = None,
) -> list[str]:
    """Aligned lines. The columns in `cuts` are shortened until the lines fit `width`."""
    columns = enumerate(zip(*rows, strict=True))
    widths = {i: max(map(len, cells)) for i, cells in columns if i not in omit}
    while width and cuts and sum(widths.values()) + 2 * (len(widths) - 1) > width:
        slack = {i: widths[i] / cut.claim for i, cut in cuts.items() if widths[i] > NARROWEST}
        if not slack:
            break
        widths[max(slack, key=slack.__getitem__)] -= 1

    def cell(text: str, i: int) -> str:
        if cuts and len(text) > widths[i]:
            kept = widths[i] - 2
            text = ".." + text[-kept:].lstrip(".") if cuts[i].keeps_end else text[:kept] + ".."
        return text.rjust(widths[i]) if i in right else text.ljust(widths[i])

    return ["  ".join(cell(row[i], i) for i in widths).rstrip() for row in rows]


def _printable(line: str) -> str:
    """A name must not be able to move the cursor or start a line."""
    return line if line.isprintable() else "".join(c if c.isprintable() else "?" for c in line)
