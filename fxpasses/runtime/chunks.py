"""The operator that runs matmuls with a wide result, and what reads them, a chunk at a time."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..graph.nodes import example_sizes
from ..memory.chunking import Extent, aligned, chunk_length, short_length, sum_dtype
from ..memory.costs import MULTIPLICATIONS
from ..memory.device import constants_for
from ..memory.operators import SCRATCH
from .chunk_body import Program, Tail, compiled_body, uncompiled_body

ALL = slice(None)
# A CPU widens the factors of a half-precision product to add it up in float32, in this many parts.
WIDENED_PARTS = 8


def _in_chunks(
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
    loop = Program.parse(program)
    rows, (length, is_short) = len(lefts[0]), _chunking(loop, lefts, rights)
    widths = [right.size(1) for right in rights]
    results = [lefts[0].new_empty((rows, n.width(widths)), dtype=n.dtype) for n in loop.results]
    pairs = list(zip(loop.tails, factors, strict=True))
    totals = [_total(loop, tail, factor, rows, widths) for tail, factor in pairs]
    buffers = []
    for kind in loop.buffers:
        height, width = (rows, length) if loop.by_classes else (length, kind.width(widths))
        # Code for a matrix without gaps would serve no narrower last chunk. A short one has
        # none, to stay small, so its last chunk compiles a second time.
        if is_short:
            buffers.append(lefts[0].new_empty((width, height), dtype=kind.dtype).t())
            continue
        padded = lefts[0].new_empty((height, aligned(width + loop.by_classes)), dtype=kind.dtype)
        # A bfloat16 matmul on AMX reads past a row's end and multiplies by 0, which keeps a NaN.
        padded[:, width:].zero_()
        buffers.append(padded[:, :width])
    body = (compiled_body if loop.is_compiled else uncompiled_body)(loop)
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
        body(*blocks, *(_chunk(each, some_rows, some_classes) for each in (*inputs, *results)))
        for (tail, factor), total in zip(pairs, totals, strict=True):
            block = blocks[tail.buffer].t() if tail.sums_rows else blocks[tail.buffer]
            total = total.t() if tail.is_transposed else total
            if loop.adds_up(tail):
                _add_product(total, block, factor[part], is_first=not start)
            elif is_short:  # BLAS packs its right operand, which had better be the small one.
                total[part] = (factor.t() @ block.t()).t()
            else:
                torch.mm(block, factor, out=total[part])
    return [*results, *(total if end else total.zero_() for total in totals)]


def _chunk(tensor: Tensor, rows: slice, classes: slice) -> Tensor:
    if not tensor.ndim:
        return tensor
    return tensor[ALL if tensor.size(0) == 1 else rows, ALL if tensor.size(1) == 1 else classes]


def _total(loop: Program, tail: Tail, factor: Tensor, rows: Any, widths: Sequence[Any]) -> Tensor:
    shape = loop.buffers[tail.buffer].width(widths) if tail.sums_rows else rows, factor.size(1)
    dtype = sum_dtype(factor.dtype) if loop.adds_up(tail) else factor.dtype
    return factor.new_empty(shape[::-1] if tail.is_transposed else shape, dtype=dtype)


def _add_product(total: Tensor, left: Tensor, right: Tensor, *, is_first: bool) -> None:
    beta = 0 if is_first else 1
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=beta)
    elif total.is_cuda:
        if not total.is_contiguous():
            total, left, right = total.t(), right.t(), left.t()
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    else:
        for inner in _parts(left.size(1), WIDENED_PARTS if len(left) < left.size(1) else 1):
            wide = right[inner].to(total.dtype)
            for part in _parts(len(left), 1 if len(left) < left.size(1) else WIDENED_PARTS):
                total[part].addmm_(left[part, inner].to(total.dtype), wide, beta=beta)
            beta = 1


def _parts(length: int, count: int) -> list[slice]:
    step = max(1, -(-length // count))
    return [slice(start, start + step) for start in range(0, length, step)]


def _extent(loop: Program, lefts: Sequence[Tensor], rights: Sequence[Tensor]) -> Extent:
    sizes = example_sizes([lefts[0].size(0), rights[0].size(1)])
    length, across = sizes[::-1] if loop.by_classes else sizes
    buffers = sum(kind.dtype.itemsize for kind in loop.buffers) + loop.temporaries
    return Extent(length, across, lefts[0].element_size(), buffers)


def _chunking(loop: Program, lefts: Sequence[Tensor], rights: Sequence[Tensor]) -> tuple[int, bool]:
    """A chunk's length, and whether it is short and so laid out class by class."""
    extent, constants = _extent(loop, lefts, rights), constants_for(lefts[0].device)
    is_independent = loop.tails and not loop.by_classes and not any(map(loop.adds_up, loop.tails))
    if is_independent and (length := short_length(extent, constants)):
        return length, True
    return chunk_length(extent, constants, by_classes=loop.by_classes), False


def _shapes(lefts: Sequence[Tensor], rights: Sequence[Tensor], *others: Any) -> list[Tensor]:
    *_, factors, program = others
    loop, rows = Program.parse(program), lefts[0].size(0)
    widths = [right.size(1) for right in rights]
    results = [lefts[0].new_empty((rows, n.width(widths)), dtype=n.dtype) for n in loop.results]
    pairs = zip(loop.tails, factors, strict=True)
    return [*results, *(_total(loop, tail, factor, rows, widths) for tail, factor in pairs)]


def _scratch(call: Mapping[str, Any]) -> int:
    loop, operands = Program.parse(call["program"]), (call["lefts"], call["rights"])
    extent = _extent(loop, *operands)
    return _chunking(loop, *operands)[0] * extent.across * extent.buffers


def _multiplications(call: Mapping[str, Any]) -> int:
    (rows,) = example_sizes(call["lefts"][0].shape[:1])
    (classes,) = example_sizes(call["rights"][0].shape[1:])
    widths = example_sizes([each.size(1) for each in (*call["lefts"], *call["factors"])])
    return rows * classes * sum(widths)


SCRATCH["fxpasses.in_chunks"] = _scratch
MULTIPLICATIONS["fxpasses.in_chunks"] = _multiplications


@functools.cache
def in_chunks() -> Any:
    """The operator, registered on first use so that importing fxpasses registers nothing."""

    @functools.wraps(_in_chunks)
    def kernel(*args: Any) -> list[Tensor]:
        with _torch.without_autocast(), torch.no_grad():
            return _in_chunks(*args)

    definition = torch.library.custom_op("fxpasses::in_chunks", kernel, mutates_args=())
    definition.register_fake(_shapes)
    return _torch.operators.default_overload(definition)
