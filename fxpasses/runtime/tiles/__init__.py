"""The operator that runs a stretch of a graph a tile at a time."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _torch, config
from ...graph.values import example_sizes
from ...ops.formulas import Arguments
from ...ops.registry import KERNEL_COPIES, MULTIPLICATIONS, SCRATCH
from ...planning.tiles.length import rounded_down, tile_bytes, tile_length, tile_lengths
from .code import code_of
from .program import Operand, TileProgram, resolved


def _in_tiles(
    inputs: Sequence[Tensor],
    sizes: Sequence[int],
    length: int,
    elements: int,
    device: torch.device,
    program: str,
) -> list[Tensor]:
    """`length` is the axis's, and `elements` are those of the widest tensor."""
    loop, code = TileProgram.parse(program), code_of(program)
    results = _empty_results(inputs, sizes, length, elements, device, program)
    for result, operand in zip(results, loop.results, strict=True):
        if operand.start is not None:
            result.fill_(operand.start)
    if not length:
        return results
    wholes = [*inputs, *results]
    with _torch.without_autocast(), torch.no_grad():
        lengths = tile_lengths(length, _fitted(program, wholes, sizes, length, elements, device)[0])
        bodies = {each: code(each, sizes, wholes, device)[0] for each in dict.fromkeys(lengths)}
        pairs = zip(wholes, (*loop.inputs, *loop.results), strict=True)
        tiles = (_tiles_of(whole, operand, sizes, lengths) for whole, operand in pairs)
        for each, *tensors in zip(lengths, *tiles, strict=True):
            bodies[each](*tensors)
    return results


def _tiles_of(
    whole: Tensor, operand: Operand, sizes: Sequence[int], lengths: list[int]
) -> Sequence[Tensor]:
    if operand.dim is None:
        return [whole] * len(lengths)
    outer, inner = resolved(operand.around, sizes)
    apart = whole.view(operand.tiled(whole.shape, outer, sum(lengths) * inner))
    dim = operand.dim + apart.ndim - whole.ndim
    return apart.split_with_sizes([each * inner for each in lengths], dim)


def _planned(loop: TileProgram, *extent: Any) -> tuple[int, int]:
    """A tile's length and its bytes."""
    return tile_length(loop.footprint, *extent), tile_bytes(loop.footprint, *extent)


def _fitted(
    program: str, wholes: Sequence[Tensor], sizes: Sequence[int], *extent: Any
) -> tuple[int, int]:
    """Tiles shrink where the body's code takes more than was planned. With the bytes still over."""
    loop, device = TileProgram.parse(program), extent[-1]
    longest, planned = _planned(loop, *extent)
    while True:
        taken = code_of(program)(longest, sizes, wholes, device)[1]
        if taken <= planned * (1 + config.MARGIN_OF_DRY_RUN) or loop.is_pinned or longest == 1:
            return longest, max(0, taken - planned)
        fixed = loop.footprint.fixed
        longest = rounded_down(longest * (planned - fixed) // (taken - fixed), device)


def _empty_results(inputs: Sequence[Tensor], sizes: Sequence[Any], *others: Any) -> list[Tensor]:
    *_, device, program = others
    return [
        torch.empty_permuted(resolved(n.shape, sizes), [*n.order], dtype=n.dtype, device=device)
        for n in TileProgram.parse(program).results
    ]


def _extent(call: Arguments) -> tuple[Any, ...]:
    return *example_sizes([call["length"], call["elements"]]), call["device"]


def count_tiles(call: Arguments) -> int:
    extent = _extent(call)
    return len(tile_lengths(extent[0], _planned(TileProgram.parse(call["program"]), *extent)[0]))


def _overrun(call: Arguments) -> int:
    """What the body's code takes beyond the plan, where its tiles cannot make up for that."""
    loop, extent = TileProgram.parse(call["program"]), _extent(call)
    can_shrink = _planned(loop, *extent)[0] >= config.SHORTEST_SHRINKING_TILE and not loop.is_pinned
    if can_shrink or not extent[0]:
        return 0
    wholes = [*call["inputs"], *call["result"]]
    return _fitted(call["program"], wholes, example_sizes(call["sizes"]), *extent)[1]


_NAME = "fxpasses.in_tiles"
SCRATCH[_NAME] = lambda call: _planned(TileProgram.parse(call["program"]), *_extent(call))[1]
KERNEL_COPIES[_NAME] = _overrun
MULTIPLICATIONS[_NAME] = lambda call: round(
    TileProgram.parse(call["program"]).multiplications * _extent(call)[1]
)


@functools.cache
def in_tiles() -> Any:
    """The operator, registered on first use so that importing fxpasses registers nothing."""
    definition = torch.library.custom_op("fxpasses::in_tiles", _in_tiles, mutates_args=())
    definition.register_fake(_empty_results)
    return _torch.operators.default_overload(definition)
