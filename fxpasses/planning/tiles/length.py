"""How long a tile is. The planner asks for an example's sizes, and a loop for those it gets."""

import math
from typing import NamedTuple

import torch

from ... import config
from ...config import constants_for
from ...graph.strides import aligned


class Footprint(NamedTuple):
    """What decides a loop's length of tile, beside its sizes."""

    itemsize: int  # Of its widest tensor.
    temporaries: float  # The bytes that a tile takes for each element of that.
    # A tile of this many bytes outweighs passing once more over the weights and the totals.
    amortizing: int
    # The most `temporaries` among the stretch's loops. Another loop gains nothing by taking less.
    most: float = 0
    fixed: int = 0  # What a tile of any length takes beside those, as for a dequantized weight.


def tile_length(footprint: Footprint, length: int, elements: int, device: torch.device) -> int:
    """For an axis of `length`, and a widest tensor with `elements`."""
    across = max(1, elements) / max(1, length)
    nbytes = allowance(footprint, elements, device)
    longest = int(min(nbytes / footprint.temporaries, config.MOST_TILE_ELEMENTS) / across)
    step = _step(longest, device)
    count = max(2, -(-length // rounded_down(longest, device)))
    return max(1, min(length, aligned(-(-length // count), step)))


def rounded_down(length: int, device: torch.device) -> int:
    return max(1, length - length % _step(length, device))


def _step(length: int, device: torch.device) -> int:
    """Even a short tile is even, so that threads get equal shares of it."""
    wanted = 2 ** max(1, length.bit_length() - 2) if length > 1 else 1
    return min(constants_for(device).tile_alignment, wanted)


def tile_bytes(footprint: Footprint, length: int, elements: int, device: torch.device) -> int:
    """What a loop may take for its tiles. One place along the axis may exceed the allowance."""
    whole = footprint.temporaries * elements
    one = whole * tile_length(footprint, length, elements, device) / max(1, length)
    return footprint.fixed + math.ceil(
        max(one, min(whole / 2, allowance(footprint, elements, device)))
    )


def allowance(footprint: Footprint, elements: int, device: torch.device) -> float:
    """The bytes that a tile is meant to take."""
    constants = constants_for(device)
    usual = constants.usual_tile_bytes
    return max(
        constants.smallest_tiled_bytes * constants.least_tile,
        min(usual, config.TILE_SHARE * elements * max(footprint.temporaries, footprint.most)),
        min(footprint.amortizing, config.TILE_SHARE * elements * footprint.itemsize),
    )


def tile_lengths(length: int, longest: int) -> list[int]:
    """A last tile of 1 would need code of its own."""
    count, rest = divmod(length, longest)
    if rest == 1 and count and longest > 2:
        return [longest] * (count - 1) + [longest - 1, 2]
    return [longest] * count + [rest] * bool(rest)
