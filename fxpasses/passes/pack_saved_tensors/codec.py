"""The nodes that pack a tensor into words, and unpack it."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from ...graph.builder import Builder
from ...graph.nodes import example_sizes, value_of
from ...graph.strides import inverse_order
from ...memory.device import constants_for
from ...memory.packing import Encoding

aten, prims = torch.ops.aten, torch.ops.prims

WORD_BITS = 32


def pack(node: Node, encoding: Encoding, order: Sequence[int]) -> Node:
    build, per_word = Builder(node.next, origin=node), WORD_BITS // encoding.bits
    values = build.cast(build.permute(node, order), torch.int32)
    if encoding.offset:
        values = build.call(aten.add.Tensor, values, encoding.offset)
    rows, columns = _grid(build, build.size(values), per_word)
    values = build.call(aten.view.default, build.contiguous_copy(values), [rows, columns])
    if isinstance(rows, int) and rows % per_word == 0:
        values = build.call(aten.view.default, values, [rows // per_word, per_word, columns])
    else:
        # Repeat the last row to fill up. A symbolic count of words is never 1, or it would guard.
        spare = 1 if isinstance(rows, int) else 2
        words = build.arithmetic(
            operator.add, build.arithmetic(operator.floordiv, rows, per_word), spare
        )
        first = build.call(aten.unsqueeze.default, _iota(build, words, torch.int64, per_word), 1)
        index = build.call(aten.add.Tensor, first, _iota(build, per_word, torch.int64))
        index = build.call(aten.clamp_max.default, index, build.arithmetic(operator.sub, rows, 1))
        values = build.call(aten._unsafe_index.Tensor, values, [index])
    shifts = _iota(build, per_word, torch.int32, encoding.bits)
    shifts = build.call(aten.unsqueeze.default, shifts, 1)
    shifted = build.call(aten.bitwise_left_shift.Tensor, values, shifts)
    return build.call(aten.sum.dim_IntList, shifted, [1], dtype=torch.int32)


def unpack(
    build: Builder,
    size: Sequence[Any],
    packed: Node,
    like: Node,
    encoding: Encoding,
    order: Sequence[int],
) -> Node:
    per_word, dtype = WORD_BITS // encoding.bits, value_of(like).dtype
    size = [size[dim] for dim in order]
    rows, _ = _grid(build, size, per_word)
    row = _iota(build, rows, torch.int64)
    # Inductor would fold a division into its index arithmetic, and then fail on a clamped row.
    word = build.call(aten.bitwise_right_shift.Tensor_Scalar, row, per_word.bit_length() - 1)
    place = build.call(aten.bitwise_and.Scalar, row, per_word - 1)
    shift = build.call(aten.mul.Tensor, place, encoding.bits)
    shift = build.call(aten.unsqueeze.default, build.cast(shift, torch.int32), 1)
    values = build.call(aten._unsafe_index.Tensor, packed, [word])
    values = build.call(aten.bitwise_right_shift.Tensor, values, shift)
    if per_word > 1:
        values = build.call(aten.bitwise_and.Scalar, values, 2**encoding.bits - 1)
    if encoding.offset:
        values = build.call(aten.sub.Tensor, values, encoding.offset)
    values = (
        build.call(aten.ne.Scalar, values, 0) if dtype == torch.bool else build.cast(values, dtype)
    )
    return build.permute(build.call(aten.view.default, values, size), inverse_order(order))


def _grid(build: Builder, size: Sequence[Any], per_word: int) -> tuple[Any, Any]:
    total = math.prod(example_sizes([value_of(length) for length in size]))
    if (grid := _rows_and_columns(build, size, per_word)) is not None:
        return grid
    is_static = all(isinstance(length, int) for length in size)
    columns = math.gcd(total, _vector_length(build)) if is_static else 1
    return (total // columns if is_static else build.product(size)), columns


def _rows_and_columns(build: Builder, size: Sequence[Any], per_word: int) -> tuple[Any, Any] | None:
    """A split of the dimensions that leaves long rows and little padding, if there is one."""
    lengths = example_sizes([value_of(length) for length in size])
    for split in range(len(size) - 1, 0, -1):
        rows, columns = math.prod(lengths[:split]), math.prod(lengths[split:])
        if columns >= _vector_length(build) and (rows % per_word == 0 or rows >= 8 * per_word):
            return build.product(size[:split]), build.product(size[split:])
    return None


def _vector_length(build: Builder) -> int:
    return constants_for(value_of(build.origin).device).vector_length


def _iota(build: Builder, length: Any, dtype: torch.dtype, step: int = 1) -> Node:
    device = value_of(build.origin).device
    options = {"start": 0, "step": step, "dtype": dtype, "device": device, "requires_grad": False}
    return build.call(prims.iota.default, length, **options)
