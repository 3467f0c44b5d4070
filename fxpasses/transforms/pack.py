"""The nodes that pack a tensor into words and unpack it, and their place in forward."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from ..config import constants_for
from ..graph.builder import Builder
from ..graph.joint import forward_nodes
from ..graph.meta import PACKED
from ..graph.nodes import aten, is_collective, reachable
from ..graph.strides import inverse_order
from ..graph.values import example_sizes, value_of
from ..ops.costs import Encoding
from ..ops.registry import MATMULS, RANDOM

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
        whole = build.arithmetic(operator.floordiv, rows, per_word)
        words = build.arithmetic(operator.add, whole, spare)
        first = build.call(aten.unsqueeze.default, build.iota(words, torch.int64, per_word), 1)
        index = build.call(aten.add.Tensor, first, build.iota(per_word))
        index = build.call(aten.clamp_max.default, index, build.arithmetic(operator.sub, rows, 1))
        values = build.call(aten._unsafe_index.Tensor, values, [index])
    shifts = build.iota(per_word, torch.int32, encoding.bits)
    shifts = build.call(aten.unsqueeze.default, shifts, 1)
    shifted = build.call(aten.bitwise_left_shift.Tensor, values, shifts)
    return build.call(aten.sum.dim_IntList, shifted, [1], dtype=torch.int32)


def unpack(build: Builder, size: Sequence[Any], packed: Node, like: Node) -> Node:
    encoding, order = like.meta[PACKED]
    per_word, dtype = WORD_BITS // encoding.bits, value_of(like).dtype
    size = [size[dim] for dim in order]
    rows, _ = _grid(build, size, per_word)
    row = build.iota(rows)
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
    is_mask = dtype == torch.bool
    values = build.call(aten.ne.Scalar, values, 0) if is_mask else build.cast(values, dtype)
    return build.permute(build.call(aten.view.default, values, size), inverse_order(order))


def _grid(build: Builder, size: Sequence[Any], per_word: int) -> tuple[Any, Any]:
    """Rows and columns. The rows are long and need little padding, if the dimensions allow."""
    lengths = example_sizes([value_of(length) for length in size])
    vector = constants_for(value_of(build.origin).device).vector_length
    for split in range(len(size) - 1, 0, -1):
        rows, columns = math.prod(lengths[:split]), math.prod(lengths[split:])
        if columns >= vector and (rows % per_word == 0 or rows >= 8 * per_word):
            return build.product(size[:split]), build.product(size[split:])
    if not all(isinstance(length, int) for length in size):
        return build.product(size), 1
    columns = math.gcd(math.prod(lengths), vector)
    return math.prod(lengths) // columns, columns


def hoist_work_for_backward(graph: Graph, num_outputs: int | None) -> None:
    """The partitioner leaves masks to the end, which keeps what they are made from alive."""
    for_forward = forward_nodes(graph, num_outputs)
    # For each node of forward proper, its position and the last node hoisted behind it.
    rank: dict[Node, int] = {}
    tails: list[Node] = []
    for node in list(graph.nodes):
        if node.op == "placeholder":
            rank[node], tails = 0, [node]
        elif node in for_forward or node.op == "output":
            rank[node] = len(tails)
            tails.append(node)
        else:
            rank[node] = max((rank[operand] for operand in node.all_input_nodes), default=0)
            tails[rank[node]].append(node)
            tails[rank[node]] = node


def move_before_last_matmul(packed: Node, mask: Node) -> None:
    """Inductor allocates for all the loops between two matmuls at once, so get out from there."""
    matmul = mask
    while matmul.op != "placeholder" and matmul not in MATMULS:
        matmul = matmul.prev
    later = reachable([matmul.next], lambda node: () if node is packed else [node.next])
    needed = {*reachable([packed], lambda node: node.all_input_nodes if node > matmul else ())}
    passed = [node for node in later if node not in needed]
    may_move = not (any(node in RANDOM for node in passed) or any(map(is_collective, needed)))
    if matmul.op != "placeholder" and matmul not in needed and may_move:
        for node in filter(needed.__contains__, later):
            matmul.prepend(node)
