"""The report that users hold."""

import functools
import operator
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import FxPassesError
from ..files import write_atomically
from ..passes.infra import Remark
from . import html, json_format, summary, text
from .data import GraphReport, Tradeoff

RENDERERS: dict[str, Callable[[list[GraphReport]], str]] = {
    ".txt": functools.partial(text.render, full=True),
    ".json": json_format.dumps,
    ".html": html.render,
}


def _total(name: str) -> Any:
    return property(lambda report: operator.attrgetter(name)(summary.totals(report.graphs)))


@dataclass(repr=False)
class Report:
    """What was rewritten and why, and what is saved for backward, graph by graph."""

    graphs: list[GraphReport] = field(default_factory=list)

    # Before is without the passes, and after is with them.
    saved_bytes_before = _total("saved.before")  # Of activations.
    saved_bytes_after = _total("saved.after")
    held_bytes_before = _total("held.before")  # With the copies of weights and inputs.
    held_bytes_after = _total("held.after")
    peak_bytes_before = _total("peak.before")  # The estimated most that a step allocates.
    peak_bytes_after = _total("peak.after")

    @property
    def remarks(self) -> list[Remark]:
        return [remark for graph in self.graphs for remark in graph.remarks]

    @property
    def tradeoffs(self) -> list[Tradeoff]:
        """Under a `memory_budget`: ways to run the step, from the lowest peak to the least time."""
        plan = summary.plan_of(self.graphs)
        return list(plan.tradeoffs) if plan else []

    def format(self, *, graphs: bool = False, full: bool = False) -> str:
        """The report as text that fits the terminal, or with `full` every row of it.

        `graphs` adds each graph before and after each pass.
        """
        return text.render(self.graphs, full=full or graphs, with_graphs=graphs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report in the format that the suffix names."""
        content = renderer_for(path)(self.graphs) + "\n"
        write_atomically(path, lambda file: file.write(content.encode(errors="backslashreplace")))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Read a report that `save` wrote as JSON."""
        try:
            return cls(json_format.loads(Path(path).read_bytes()))
        except OSError as error:
            raise FxPassesError(f"{path}: cannot read: {error.strerror}") from error
        except FxPassesError as error:
            raise FxPassesError(f"{path}: {error}") from error

    def __str__(self) -> str:
        return self.format()

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return html.render_framed(self.graphs)


def renderer_for(path: str | os.PathLike[str]) -> Callable[[list[GraphReport]], str]:
    renderer = RENDERERS.get(Path(path).suffix.lower())
    if renderer is None:
        raise FxPassesError(f"{path}: a report's name ends in {', '.join(RENDERERS)}")
    return renderer
