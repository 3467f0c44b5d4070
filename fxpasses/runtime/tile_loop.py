"""The operator that runs matmuls with a wide result, and what reads them, a tile at a time."""

import base64
import contextlib
import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch, config
from ..config import constants_for
from ..graph.strides import aligned
from ..graph.values import example_sizes
from ..liveness.dry_run import trace_allocations
from ..liveness.lifetimes import Profile
from ..ops.formulas import Arguments
from ..ops.registry import MULTIPLICATIONS, SCRATCH
from ..ops.rounding import round_before_ties

ALL = slice(None)


_Body = Callable[..., object]


class Columns(NamedTuple):
    """A matrix with a row for each of the heads' rows."""

    dtype_name: str
    head: int | None  # The head that it is as wide as.
    fixed_width: int = 0  # If there is none.

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype_name)

    def width(self, widths: Sequence[Any]) -> Any:
        return self.fixed_width if self.head is None else widths[self.head]


class Tail(NamedTuple):
    """A matmul that reads a buffer, once the body has filled it."""

    buffer: int
    sums_rows: bool  # As a weight's gradient does. Otherwise it sums the classes.
    is_transposed: bool  # Whether its result has the factor's dimension first.


class TileProgram(NamedTuple):
    """What a loop computes. It travels as text, so that Inductor's caches can store it."""

    # Python for `forward(self, *buffers, *inputs, *results)`, which writes to its arguments.
    source: str
    buffers: tuple[Columns, ...]  # The heads' come first.
    results: tuple[Columns, ...]
    tails: tuple[Tail, ...]
    temporaries: int  # The bytes that the body allocates for each element of a tile.
    by_classes: bool
    is_compiled: bool

    def adds_up(self, tail: Tail) -> bool:
        """Whether each tile adds to all of the tail's result, or makes a part of it."""
        return tail.sums_rows != self.by_classes

    def itemsize(self, temporaries: int | None = None) -> int:
        """The bytes for each element of a tile."""
        return sum(kind.dtype.itemsize for kind in self.buffers) + (temporaries or self.temporaries)

    def text(self) -> str:
        # Inductor's C++ wrapper does not escape a string.
        return base64.b64encode(json.dumps(self).encode()).decode()

    @staticmethod
    @functools.cache
    def parse(text: str) -> "TileProgram":
        source, buffers, results, tails, *settings = json.loads(base64.b64decode(text))
        columns = (tuple(Columns(*each) for each in group) for group in (buffers, results))
        return TileProgram(source, *columns, tuple(Tail(*each) for each in tails), *settings)  # type: ignore[call-arg, arg-type]


@functools.cache
def _uncompiled_body(program: TileProgram) -> _Body:
    names = {"torch": torch, "inf": math.inf, "nan": math.nan, "device": torch.device}
    exec(program.source, names)
    forward: Any = names["forward"]
    return functools.partial(forward, None)


class _Overrun(Exception):
    """A body's code takes more than was planned, so its loop starts again with shorter tiles."""


# The `temporaries` of those bodies, as a dry run has found them.
_found: dict[TileProgram, int] = {}


def _allocated_by(code: Any, inputs: Sequence[Any]) -> int:
    (profile := Profile()).settle(trace_allocations(code, inputs))
    return profile.peak()


@functools.cache
def _compiled_body(program: TileProgram) -> _Body:
    """It is compiled when it first runs, for tiles of any length."""
    variants: dict[object, list[_torch.inductor.Code]] = {}

    def run(*args: Tensor) -> object:
        rows, classes = args[0].shape
        if rows == 1 or classes == 1:  # Nothing would tell a broadcast from a tile's own size.
            return _uncompiled_body(program)(*args)
        # Only a loop over classes has no other sizes than these two.
        varying = [
            [n != 1 and (not dim or program.by_classes) for dim, n in enumerate(t.shape)]
            for t in args
        ]
        known = variants.setdefault(tuple(map(_form, args, varying)), [])
        code = next((code for code in known if code.accepts(args[0].shape)), None)
        if code is None:
            body, hooks = _uncompiled_body(program), (round_before_ties, _allocated_by)
            known.append(code := _torch.inductor.compile_writing(body, args, varying, *hooks))
            taken = round(code.nbytes / (rows * classes))
            if taken > _found.get(program, program.temporaries):
                _found[program] = taken
                raise _Overrun
        return code.run(*args)

    return run


def _form(tensor: Tensor, varying: Sequence[bool]) -> object:
    """What generated code takes for granted, beside its guards."""
    sizes = tuple(None if v else n for v, n in zip(varying, tensor.shape, strict=True))
    steps = tuple(step for n, step in zip(tensor.shape, tensor.stride(), strict=True) if n != 1)
    return sizes, steps, tensor.device, tensor.dtype


class Tiling(NamedTuple):
    length: int
    is_short: bool  # If so, it is laid out class by class.
    nbytes: int


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """In which the tiles' products are added up."""
    return torch.promote_types(dtype, torch.float32)


def _in_tiles(
    lefts: Sequence[Tensor],
    rights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    inputs: Sequence[Tensor],
    factors: Sequence[Tensor],
    program: str,
) -> list[Tensor]:
    """Each head is `left @ right + bias`. The body's first results are returned, and its others
    are multiplied by the tails' factors. An input whose size is 1 is broadcast.
    """
    loop = TileProgram.parse(program)
    rows, (length, is_short, _) = len(lefts[0]), _tiling(loop, lefts[0], rights[0])
    length = max(1, length * loop.itemsize() // loop.itemsize(_found.get(loop)))
    widths = [right.size(1) for right in rights]
    made = _empty_results(lefts, rights, factors, program)
    results, totals = made[: len(loop.results)], made[len(loop.results) :]
    buffers = []
    for kind in loop.buffers:
        height, width = (rows, length) if loop.by_classes else (length, kind.width(widths))
        # Code for a matrix without gaps would serve no narrower last tile. A short one has
        # none, to stay small, so its last tile compiles a second time.
        if is_short:
            buffers.append(lefts[0].new_empty((width, height), dtype=kind.dtype).t())
            continue
        stride = aligned(width + loop.by_classes, config.ROW_ALIGNMENT)
        padded = lefts[0].new_empty((height, stride), dtype=kind.dtype)
        # A bfloat16 matmul on AMX reads past a row's end and multiplies by 0, which keeps a NaN.
        padded[:, width:].zero_()
        buffers.append(padded[:, :width])
    body = (_compiled_body if loop.is_compiled else _uncompiled_body)(loop)
    end = widths[0] if loop.by_classes else rows
    for start in range(0, end, length):
        part, used = slice(start, min(start + length, end)), slice(min(length, end - start))
        some_rows, some_classes = (ALL, part) if loop.by_classes else (part, ALL)
        blocks = [buffer[:, used] if loop.by_classes else buffer[used] for buffer in buffers]
        for left, right, bias, block in zip(lefts, rights, biases, blocks, strict=False):
            if bias is None:
                torch.mm(left[some_rows], right[:, some_classes], out=block)
            else:
                torch.addmm(bias[some_classes], left[some_rows], right[:, some_classes], out=block)
        body(*blocks, *(_tile(each, some_rows, some_classes) for each in (*inputs, *results)))
        for tail, factor, total in zip(loop.tails, factors, totals, strict=True):
            block = blocks[tail.buffer].t() if tail.sums_rows else blocks[tail.buffer]
            total = total.t() if tail.is_transposed else total
            if loop.adds_up(tail):
                _add_product(total, block, factor[part], is_first=not start)
            elif is_short:  # BLAS packs its right operand, which had better be the small one.
                total[part] = (factor.t() @ block.t()).t()
            else:
                torch.mm(block, factor, out=total[part])
    return [*results, *(total if end else total.zero_() for total in totals)]


def _tile(tensor: Tensor, rows: slice, classes: slice) -> Tensor:
    if not tensor.ndim:
        return tensor
    return tensor[ALL if tensor.size(0) == 1 else rows, ALL if tensor.size(1) == 1 else classes]


def _add_product(total: Tensor, left: Tensor, right: Tensor, *, is_first: bool) -> None:
    beta = 0 if is_first else 1
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=beta)
    elif total.is_cuda:
        if not total.is_contiguous():
            total, left, right = total.t(), right.t(), left.t()
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    else:
        for inner in _parts(left.size(1), config.WIDENED_PARTS if len(left) < left.size(1) else 1):
            wide = right[inner].to(total.dtype)
            for part in _parts(len(left), 1 if len(left) < left.size(1) else config.WIDENED_PARTS):
                total[part].addmm_(left[part, inner].to(total.dtype), wide, beta=beta)
            beta = 1


def _parts(length: int, count: int) -> list[slice]:
    step = max(1, -(-length // count))
    return [slice(start, start + step) for start in range(0, length, step)]


def _tiling(loop: TileProgram, left: Tensor, right: Tensor) -> Tiling:
    constants, sizes = constants_for(left.device), example_sizes([left.size(0), right.size(1)])
    length, across = sizes[::-1] if loop.by_classes else sizes
    per_line = max(1, across) * loop.itemsize()
    frugal = int(config.TILE_SHARE * length * left.element_size() / loop.itemsize())
    longest = max(frugal, constants.smallest_logits_bytes // 8 // per_line)
    longest = min(longest, config.MOST_TILE_ELEMENTS // max(1, across))
    longest = min(longest, length if loop.by_classes else constants.most_rows)
    step = next((n for n in (constants.tile_alignment, 16) if longest >= 2 * n), 1)
    count = max(1, -(-length // max(1, longest // step * step)))
    usual = max(1, min(length, aligned(-(-length // count), step)))
    # Tiles that add to no total, as with a frozen head, may be short. Each length is a stride too,
    # and so compiles anew. Doubling keeps them few.
    short = config.FEWEST_TILE_ROWS
    while 2 * short <= config.SHORT_TILE_SHARE * length:
        short *= 2
    is_independent = loop.tails and not loop.by_classes and not any(map(loop.adds_up, loop.tails))
    is_large = usual * per_line > constants.smallest_logits_bytes
    if is_independent and is_large and constants.has_short_tiles and short < usual:
        return Tiling(short, True, short * per_line)
    return Tiling(usual, False, usual * per_line)


def _empty_results(lefts: Sequence[Tensor], rights: Sequence[Tensor], *others: Any) -> list[Tensor]:
    *_, factors, program = others
    loop, rows = TileProgram.parse(program), lefts[0].size(0)
    widths = [right.size(1) for right in rights]
    results = [lefts[0].new_empty((rows, n.width(widths)), dtype=n.dtype) for n in loop.results]
    for tail, factor in zip(loop.tails, factors, strict=True):
        shape = loop.buffers[tail.buffer].width(widths) if tail.sums_rows else rows, factor.size(1)
        dtype = sum_dtype(factor.dtype) if loop.adds_up(tail) else factor.dtype
        results.append(factor.new_empty(shape[::-1] if tail.is_transposed else shape, dtype=dtype))
    return results


def _scratch(call: Arguments) -> int:
    return _tiling(TileProgram.parse(call["program"]), call["lefts"][0], call["rights"][0]).nbytes


def _multiplications(call: Arguments) -> int:
    width = sum(example_sizes([each.size(1) for each in (*call["lefts"], *call["factors"])]))
    return width * math.prod(example_sizes([call["lefts"][0].size(0), call["rights"][0].size(1)]))


SCRATCH["fxpasses.in_tiles"] = _scratch
MULTIPLICATIONS["fxpasses.in_tiles"] = _multiplications


@functools.cache
def in_tiles() -> Any:
    """The operator, registered on first use so that importing fxpasses registers nothing."""

    @functools.wraps(_in_tiles)
    def kernel(*args: Any) -> list[Tensor]:
        while True:
            with _torch.without_autocast(), torch.no_grad(), contextlib.suppress(_Overrun):
                return _in_tiles(*args)

    definition = torch.library.custom_op("fxpasses::in_tiles", kernel, mutates_args=())
    definition.register_fake(_empty_results)
    return _torch.operators.default_overload(definition)
