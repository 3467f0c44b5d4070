"""The report that users hold."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import FxPassesError
from ..files import write_atomically
from . import json_format, text
from .data import GraphReport, Remark


@dataclass(repr=False)
class Report:
    """What was rewritten and why, and what is saved for backward, graph by graph."""

    graphs: list[GraphReport] = field(default_factory=list)

    @property
    def remarks(self) -> list[Remark]:
        return [remark for graph in self.graphs for remark in graph.remarks]

    @property
    def saved_bytes_before(self) -> int:
        """Bytes of activations that would be saved without the passes."""
        return sum(tensor.nbytes for graph in self.graphs for tensor in graph.saved_before)

    @property
    def saved_bytes_after(self) -> int:
        """Bytes of activations that are saved with them."""
        return sum(tensor.nbytes for graph in self.graphs for tensor in graph.saved_after)

    def format(self, *, graphs: bool = False) -> str:
        """The report as text. `graphs` adds each graph before and after each pass."""
        return text.render(self.graphs, with_graphs=graphs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report in the format that the suffix names."""
        renderers = {".txt": self.format, ".json": lambda: json_format.dumps(self.graphs)}
        render = renderers.get(Path(path).suffix.lower())
        if render is None:
            raise FxPassesError(f"{path}: a report's name ends in {', '.join(renderers)}")
        write_atomically(path, lambda file: file.write(f"{render()}\n".encode()))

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
