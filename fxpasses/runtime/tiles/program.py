"""What a loop over tiles computes. It travels as text, so that Inductor's caches can store it."""

import base64
import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...planning.tiles.length import Footprint

# A number, or as text the position of one among the sizes that the loop is called with.
Size = int | str


def resolved(given: Sequence[Size], sizes: Sequence[Any]) -> list[Any]:
    return [size if isinstance(size, int) else sizes[int(size)] for size in given]


class Operand(NamedTuple):
    """An input or a result."""

    dtype_name: str
    shape: Sequence[Size]
    dim: int | None  # That of the axis. With None each tile gets all of it.
    around: Sequence[Size]  # `Axis.outer` and `Axis.inner`.
    varying_strides: Sequence[bool]
    is_on_host: bool = False
    order: Sequence[int] = ()  # In which a result's dimensions are laid out.
    start: float | None = None  # Of a total.

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype_name)

    def tiled(self, values: Sequence[Any], outer: Any, along: Any) -> list[Any]:
        """A tile's shape or strides. An outer part of the axis's dimension is one of its own."""
        if self.dim is None:
            return list(values)
        middle = [along] if self.around[0] == 1 else [outer, along]
        return [*values[: self.dim], *middle, *values[self.dim + 1 :]]


class TileProgram(NamedTuple):
    # Python for `forward(self, length, *sizes, *inputs, *results)`, which writes to the results.
    source: str
    inputs: Sequence[Operand]
    results: Sequence[Operand]
    footprint: Footprint
    multiplications: float  # For each element of the widest tensor.
    is_pinned: bool  # As in `Stretch`.
    is_compiled: bool

    def text(self) -> str:
        # Inductor's C++ wrapper does not escape a string.
        return base64.b64encode(json.dumps(self).encode()).decode()

    @staticmethod
    @functools.cache
    def parse(text: str) -> "TileProgram":
        source, inputs, results, footprint, *settings = json.loads(base64.b64decode(text))
        operands = ([Operand(*each) for each in group] for group in (inputs, results))
        return TileProgram(source, *operands, Footprint(*footprint), *settings)  # type: ignore[call-arg, arg-type]
