"""A Markdown table, written a row at a time so that a run which is cut short leaves its results."""

from collections.abc import Iterable, Sequence
from pathlib import Path


class Table:
    """Goes to standard output, and to `path` if there is one."""

    def __init__(self, caption: str, headers: Sequence[str], path: Path | None = None) -> None:
        self._path = path
        self._width = len(headers)
        if path:
            path.write_text("")
        self.write(caption + "\n")
        self.add(headers)
        self.write("|---" * self._width + "|")

    def add(self, cells: Iterable[object]) -> None:
        texts = [str(cell) for cell in cells]
        self.write("| " + " | ".join(texts + [""] * (self._width - len(texts))) + " |")

    def write(self, line: str) -> None:
        print(line, flush=True)
        if self._path:
            with self._path.open("a") as file:
                print(line, file=file)
