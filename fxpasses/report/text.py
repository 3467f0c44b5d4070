"""Reports for a terminal."""

import re
from collections import defaultdict
from collections.abc import Sequence

from tabulate import tabulate

from .data import GraphReport, SavedTensor


def format_bytes(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def headline(graphs: list[GraphReport]) -> str:
    before = sum(tensor.nbytes for graph in graphs for tensor in graph.saved_before)
    after = sum(tensor.nbytes for graph in graphs for tensor in graph.saved_after)
    remarks = [remark for graph in graphs for remark in graph.remarks]
    applied = sum(remark.applied for remark in remarks)
    share = f" ({after / before:.0%})" if before else ""
    return (
        f"Saved for backward: {format_bytes(before)} -> {format_bytes(after)}{share}. "
        f"Rewrites: {applied} made, {len(remarks) - applied} declined. Graphs: {len(graphs)}."
    )


def render(graphs: list[GraphReport], with_graphs: bool) -> str:
    blocks = [headline(graphs)]
    for number, graph in enumerate(graphs, 1):
        blocks.append(f"Graph {number}: {graph.label}")
        rows = [
            (r.pass_name, "made" if r.applied else "declined", r.source, r.module, r.reason)
            for r in graph.remarks
        ]
        blocks += _table(rows, ["pass", "rewrite", "source", "module", "reason"])
        blocks += _saved("saved before", graph.saved_before) + _saved(
            "saved after", graph.saved_after
        )
        for snapshot in graph.snapshots if with_graphs else ():
            blocks.append(f"Before {snapshot.pass_name} ({snapshot.stage}):\n{snapshot.before}")
            blocks.append(f"After {snapshot.pass_name} ({snapshot.stage}):\n{snapshot.after}")
    return "\n\n".join(blocks)


def _saved(title: str, tensors: list[SavedTensor]) -> list[str]:
    rows = [
        (f"{t.dtype}{t.shape}", format_bytes(t.nbytes), t.source, t.module, t.needed_by)
        for t in sorted(tensors, key=lambda tensor: -tensor.nbytes)
    ]
    return _table(rows, [title, "each", "source", "module", "needed by"])


def _table(rows: Sequence[tuple[str, ...]], headers: list[str]) -> list[str]:
    """Rows that differ only in the numbers of their module paths fold into one."""
    column = headers.index("module")
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for row in rows:
        pattern = re.sub(r"(?<=\.)\d+\b", "*", row[column])
        groups[(*row[:column], pattern, *row[column + 1 :])].append(row[column])
    folded = [
        (
            len(paths),
            *row[:column],
            paths[0] if len(set(paths)) == 1 else row[column],
            *row[column + 1 :],
        )
        for row, paths in groups.items()
    ]
    return [tabulate(folded, ["count", *headers], disable_numparse=True)] if rows else []
