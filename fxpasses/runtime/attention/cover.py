"""Covering what a mask lets through with tiles, as many as possible of which need no mask."""

import enum
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import config
from ...config import constants_for
from .mask import Mask


class TileKind(enum.IntEnum):
    MASKED = 0
    CAUSAL = 1  # Its first row sees its first key, and each further row one more.
    DENSE = 2
    EMPTY = 3


class MaskTile(NamedTuple):
    """Each row of each sample is in one tile, which has all the keys that the row sees."""

    sample: int  # With -1 it is for every sample.
    row_start: int
    row_stop: int
    key_start: int
    key_stop: int
    kind: int


class _Rows(NamedTuple):
    """For each row, the range that has all the keys that it sees."""

    start: Tensor
    stop: Tensor
    is_solid: Tensor  # Whether it sees every one of those, with no bias.


def cover(mask: Mask, rows: int, keys: int, width: int) -> list[MaskTile]:
    """`width` is that of all heads together. It waits for the device once."""
    constants, found = constants_for(mask.device), _summary(mask, rows, keys)
    start, stop = found.start.amin(0), found.stop.amax(0)
    is_shared = found.is_solid & (found.start == start) & (found.stop == stop)
    together = list(_tiles(-1, _Rows(start, stop, is_shared.all(0)), constants.rows_of_a_mask_tile))
    if all(tile.kind != TileKind.MASKED for tile in together) or mask.samples == 1:
        return together
    samples = enumerate(map(_Rows, *found))
    apart = [tile for i, own in samples for tile in _tiles(i, own, constants.rows_of_a_mask_tile)]

    def time(tile: MaskTile) -> float:
        pairs = (tile.row_stop - tile.row_start) * (tile.key_stop - tile.key_start)
        share = {TileKind.CAUSAL: 1 / 2, TileKind.MASKED: constants.price_of_a_bias}
        products = 2 * width * pairs * share.get(TileKind(tile.kind), 1)
        calls = config.LAUNCHES_OF_A_MASK_TILE * constants.multiplications_per_launch
        return products * (mask.samples if tile.sample < 0 else 1) + calls

    return min(together, apart, key=lambda tiles: sum(map(time, tiles)))


def rows_at_once(mask: Mask, rows: int, keys: int) -> tuple[int, int]:
    """Those that `cover` looks at, and the bytes that it then takes."""
    nbytes = mask.bytes_of_a_row(sys.maxsize, keys, torch.int32.itemsize + 3)
    constants = constants_for(mask.device)
    allowed = constants.usual_tile_bytes * config.SHARE_OF_AN_ATTENTION_CALL
    count = max(1, min(rows, int(allowed // max(1, nbytes))))
    return count, count * nbytes


def _summary(mask: Mask, rows: int, keys: int) -> _Rows:
    like: Any = {"dtype": torch.int32, "device": mask.device}
    rising = torch.arange(1, keys + 1, **like)
    falling, step = rising.flip(0), rows_at_once(mask, rows, keys)[0]
    found = torch.empty(3, mask.samples, rows, **like)
    for first in range(0, rows, step):
        part = slice(first, min(rows, first + step))
        seen, plain = _seen(mask.tile(slice(None), slice(None), part, slice(0, keys)))
        found[0, :, part], found[1, :, part] = ((seen * n).amax(-1) for n in (falling, rising))
        found[2, :, part] = plain.int().sum(-1, dtype=torch.int32)
    is_solid = found[2] == (found[0] + found[1] - keys).clamp_min(0)
    if mask.program.steps[-1].dtype_name != "bool":
        # With every score lowered alike, a row sees all keys after all.
        is_solid &= found[1] > 0
        found[:2] = torch.where(found[1] > 0, found[:2], keys)
    # Zeros stand for the costliest row, which is what a simulated device then gets.
    before, after, is_solid = torch.stack([keys - found[0], keys - found[1], is_solid]).cpu()
    return _Rows(before, keys - after, is_solid.bool())


def _seen(tile: Tensor) -> tuple[Tensor, Tensor]:
    """As bytes: the keys that any head sees, and those that all see with no bias."""
    both = (tile, tile) if tile.dtype == torch.bool else (_is_above_least(tile), tile == 0)
    seen, plain = (each.view(torch.uint8) for each in both)
    return (seen[:, 0], plain[:, 0]) if tile.size(1) == 1 else (seen.amax(1), plain.amin(1))


def _is_above_least(bias: Tensor) -> Tensor:
    """A NaN counts, so that it reaches the result."""
    return (bias <= torch.finfo(bias.dtype).min).logical_not_()


def _tiles(sample: int, rows: _Rows, most_masked: int) -> Iterator[MaskTile]:
    def tile(first: int, last: int, kind: TileKind) -> MaskTile:
        start, stop = int(rows.start[first:last].min()), int(rows.stop[first:last].max())
        is_empty = start >= stop
        return MaskTile(
            sample, first, last, *((0, 0, TileKind.EMPTY) if is_empty else (start, stop, kind))
        )

    done, count = 0, len(rows.start)
    shortest = min(count, most_masked // 2)
    for first, last, kind in [*sorted(_runs(rows, shortest)), (count, count, TileKind.EMPTY)]:
        # A causal run's last row may also be the first of a dense one.
        if first < done and kind is TileKind.CAUSAL:
            continue
        for start in range(done, first, most_masked):
            yield tile(start, min(first, start + most_masked), TileKind.MASKED)
        if (first := max(first, done)) < last:
            yield tile(first, last, kind)
        done = max(done, last)


def _runs(rows: _Rows, shortest: int) -> Iterator[tuple[int, int, TileKind]]:
    """The ranges of rows that a kernel with no mask can take."""
    is_alike = rows.is_solid[1:] & rows.is_solid[:-1] & (rows.start.diff() == 0)
    edge = torch.zeros(1, dtype=torch.bool, device="cpu")
    for growth, kind in ((1, TileKind.CAUSAL), (0, TileKind.DENSE)):
        goes_on = is_alike & (rows.stop.diff() == growth)
        firsts, lasts = goes_on.diff(prepend=edge, append=edge).nonzero().view(-1, 2).unbind(1)
        is_fit = lasts + 1 - firsts >= shortest
        if kind is TileKind.CAUSAL:
            is_fit &= (rows.stop - rows.start)[firsts] == 1
        bounds = zip(firsts[is_fit].tolist(), lasts[is_fit].tolist(), strict=True)
        yield from ((first, last + 1, kind) for first, last in bounds)
