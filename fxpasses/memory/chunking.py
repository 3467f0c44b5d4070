"""How long a chunk of wide rows is, and what a loop over such chunks allocates."""

from typing import NamedTuple

import torch

from .device import Constants

# The share of the logits' bytes that a chunk's buffers may take together.
SHARE = 0.22
# Generated code may count a chunk's elements in 32 bits.
MOST_ELEMENTS = 2**30
# Tensor cores want each row of a matrix to start at a multiple of this many elements.
ROW_ALIGNMENT = 64
# The share of the rows in a short chunk. Below the fewest, a matmul mostly waits for its weight.
SHORT_SHARE, FEWEST_ROWS = 0.05, 48


class Extent(NamedTuple):
    """Of a loop that walks along `length`, and holds buffers of `across` elements for each."""

    length: int
    across: int
    itemsize: int  # Of the logits.
    buffers: int  # The itemsizes of all that is as wide as they are, added up.


def chunk_length(extent: Extent, constants: Constants, *, by_classes: bool) -> int:
    length, across = extent.length, max(1, extent.across)
    frugal = int(SHARE * length * extent.itemsize / extent.buffers)
    longest = max(frugal, constants.smallest_logits_bytes // 8 // (across * extent.buffers))
    longest = min(longest, MOST_ELEMENTS // across, length if by_classes else constants.most_rows)
    step = next((n for n in (constants.chunk_alignment, 16) if longest >= 2 * n), 1)
    longest = max(1, longest // step * step)
    count = max(1, -(-length // longest))
    return max(1, min(length, aligned(-(-length // count), step)))


def short_length(extent: Extent, constants: Constants) -> int | None:
    """For chunks that add to no total, as with a frozen head. None if the usual ones are small."""
    usual = chunk_length(extent, constants, by_classes=False)
    is_large = usual * extent.across * extent.buffers > constants.smallest_logits_bytes
    short = FEWEST_ROWS
    # Each length is a stride too, and so compiles anew. Doubling keeps them few.
    while 2 * short <= SHORT_SHARE * extent.length:
        short *= 2
    return short if constants.has_short_chunks and is_large and short < usual else None


def aligned(length: int, step: int = ROW_ALIGNMENT) -> int:
    return -(-length // step) * step


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """In which the chunks' products are added up."""
    return torch.promote_types(dtype, torch.float32)
