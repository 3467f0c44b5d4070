"""A mask of length by length as a function of a few vectors, which makes any tile of it."""

import base64
import functools
import json
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import config
from ...graph.strides import aligned
from ...graph.values import are_equal, example_sizes

# By their names in Dynamo's graph. Each works element by element, and none is random.
POINTWISE_STEPS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(operator, name) for name in ("and_", "or_", "xor", "invert", "neg", "abs")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "truediv", "floordiv", "mod")
    },
    **{f"logical_{name}": getattr(torch, f"logical_{name}") for name in ("and", "or", "not")},
    **{name: getattr(torch, name) for name in ("where", "masked_fill", "minimum", "maximum")},
    "to": lambda value: value,
}
TRIANGLES = ("tril", "triu")
ROWS_DIM, KEYS_DIM = 2, 3  # A mask is [samples, heads, rows, keys], where the first two may be 1.
BITS_DIM = 4  # In the place of the keys, for a matrix that has eight of them in each byte.


class MaskStep(NamedTuple):
    name: str
    args: Sequence[Any]  # A number, or as text the position of a vector or of an earlier step.
    dtype_name: str


class MaskProgram(NamedTuple):
    """It travels as text, so that Inductor's caches can store it."""

    # For each vector, the mask's dimension that each of its own stands for. None has size 1.
    vectors: Sequence[Sequence[int | None]]
    steps: Sequence[MaskStep]
    itemsize: int  # The most bytes that the steps take at once, for each element of the mask.

    def text(self) -> str:
        # Inductor's C++ wrapper does not escape a string.
        return base64.b64encode(json.dumps(self).encode()).decode()

    def with_packed_matrices(self, dtypes: Sequence[torch.dtype]) -> "MaskProgram":
        """For vectors of these dtypes, among which the boolean matrices have been packed."""
        pairs = list(zip(self.vectors, dtypes, strict=True))
        count = sum(is_packed(*pair) for pair in pairs)
        vectors = [
            [*(dim if dim in dims else None for dim in (0, 1)), ROWS_DIM, BITS_DIM]
            if is_packed(dims, dtype)
            else dims
            for dims, dtype in pairs
        ]
        return MaskProgram(vectors, self.steps, self.itemsize + 2 * count)

    @staticmethod
    @functools.cache
    def parse(text: str) -> "MaskProgram":
        vectors, steps, itemsize = json.loads(base64.b64decode(text))
        return MaskProgram(vectors, [MaskStep(*step) for step in steps], itemsize)


def has_rows_and_keys(dims: Sequence[int | None]) -> bool:
    return ROWS_DIM in dims and KEYS_DIM in dims


def is_packed(dims: Sequence[int | None], dtype: torch.dtype) -> bool:
    return has_rows_and_keys(dims) and dtype == torch.bool


class Mask:
    def __init__(self, program: str, vectors: Sequence[Tensor], device: torch.device) -> None:
        self.program, self.device = MaskProgram.parse(program), device
        pairs = zip(self.program.vectors, vectors, strict=True)
        self._sizes = [dict(zip(dims, vector.shape, strict=True)) for dims, vector in pairs]
        self.samples, self.heads = (
            next((sizes[dim] for sizes in self._sizes if dim in sizes), 1) for dim in (0, 1)
        )
        self._given = vectors
        steps = enumerate(self.program.steps)
        self._last_reads = {
            arg: i for i, step in steps for arg in step.args if isinstance(arg, str)
        }

    @functools.cached_property
    def vectors(self) -> list[Tensor]:
        """In four dimensions. One with none stays so, since it is promoted as a number is."""
        return [
            vector.reshape([sizes.get(dim, 1) for dim in range(4)])
            if vector.ndim and BITS_DIM not in sizes
            else vector
            for vector, sizes in zip(self._given, self._sizes, strict=True)
        ]

    def tile(self, samples: slice, heads: slice, rows: slice, keys: slice) -> Tensor:
        """`rows` and `keys` have a start and a stop."""
        parts = (
            _unpacked(_part(vector, (samples, heads, rows)), keys)
            if BITS_DIM in sizes
            else _part(vector, (samples, heads, rows, keys))
            for vector, sizes in zip(self.vectors, self._sizes, strict=True)
        )
        values = {str(i): part for i, part in enumerate(parts)}
        shape = -1, -1, rows.stop - rows.start, keys.stop - keys.start
        for index, (name, given, dtype_name) in enumerate(self.program.steps):
            args = [values[arg] if isinstance(arg, str) else arg for arg in given]
            values = {key: n for key, n in values.items() if self._last_reads.get(key) != index}
            dtype = getattr(torch, dtype_name)
            if name == "full":
                result = torch.full((1, 1, 1, 1), given[0], dtype=dtype, device=self.device)
            elif name in TRIANGLES:
                result = getattr(args[0].expand(shape), name)(args[1] + rows.start - keys.start)
            else:
                result = POINTWISE_STEPS[name](*args).to(dtype)
            values[str(len(self.vectors) + index)] = result
        return result[(None,) * (4 - result.ndim)].expand(shape)

    def bytes_of_a_row(self, samples: int, keys: int, beside: int) -> int:
        """`beside` is what the caller makes of each element while it has the tile."""
        last = getattr(torch, self.program.steps[-1].dtype_name).itemsize
        itemsize = max(self.program.itemsize, last + beside)
        heads, own = example_sizes([self.heads, self.samples])
        return min(samples, own) * heads * aligned(keys, config.BIAS_ALIGNMENT) * itemsize


def _part(vector: Tensor, slices: Sequence[slice]) -> Tensor:
    pairs = zip(vector.shape, slices, strict=False)
    return vector[tuple(slice(None) if are_equal(size, 1) else part for size, part in pairs)]


def pack_rows(matrix: Tensor, into: Tensor) -> None:
    padded = torch.constant_pad_nd(matrix.view(torch.uint8), [0, -matrix.size(3) % 8])
    into.copy_((padded.unflatten(3, (-1, 8)) * _bits(into.device)).sum(4, dtype=torch.uint8))


def _unpacked(packed: Tensor, keys: slice) -> Tensor:
    first, offset = divmod(keys.start, 8)
    bits = packed[..., first : -(-keys.stop // 8), None] & _bits(packed.device)
    return bits.flatten(3)[..., offset : offset + keys.stop - keys.start] != 0


def _bits(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)
