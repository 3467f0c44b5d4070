"""Save masks, signs and indices in as few bits as hold them."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ..analysis.layout import CHANNELS_LAST, channels_last_nodes
from ..analysis.listing import dtype_name
from ..analysis.nodes import example_sizes, nbytes, outputs, torch_name, value_of
from ..analysis.packing import Encoding, encoding_of
from ..analysis.saved import forward_nodes, view_root
from ..analysis.strides import inverse_order, memory_order
from .base import Pass, current_context
from .builder import Builder

aten, prims = torch.ops.aten, torch.ops.prims

WORD_BITS = 32
VECTOR_LENGTH = 16


class PackSavedTensors(Pass):
    """Pack what forward saves into 32-bit words, and unpack it where backward reads it.

    1. A boolean takes one bit: the masks of ReLU, ReLU6, leaky ReLU, clamp and dropout.
    2. A sign, which is all that `abs` needs, takes two.
    3. An index takes 2, 4, 8, 16 or 32, by the length that it points into.

    The tensor is cut into rows along its innermost dimensions, and a word holds one column of
    neighbouring rows. Both directions then vectorise, and fuse with the kernels around them.

    It leaves tensors under 4 KiB. It declines for one that is also an output, and for one whose
    size depends on data.
    """

    stage = "split"

    def rewrite(self, graph_module: GraphModule) -> bool:
        context = current_context()
        backward = context.backward
        if backward is None or graph_module is not context.root:
            return False
        results = outputs(graph_module.graph)
        returned = {
            view_root(n) for n in results[: context.num_forward_outputs] if isinstance(n, Node)
        }
        received = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
        images = channels_last_nodes(graph_module) if _may_change_layout(backward) else set()
        position = {node: i for i, node in enumerate(backward.graph.nodes)}
        packed: dict[Node, Node] = {}
        for node in results[context.num_forward_outputs :]:
            root = view_root(node)
            encoding = encoding_of(root)
            placeholder = received.get(node.name)
            if encoding is None or placeholder is None or not placeholder.users:
                continue
            if root in returned:
                self.remark(root, "it is an output too, so it stays alive", applied=False)
                continue
            build = Builder(min(placeholder.users, key=lambda n: position.get(n, -1)), placeholder)
            size = build.from_inputs(value_of(node).shape)
            if size is None or nbytes(value_of(node)) > nbytes(value_of(root)):
                self.remark(root, "its size depends on data, or it is expanded", applied=False)
                continue
            order = CHANNELS_LAST if node in images else memory_order(value_of(node))
            packed[node] = _pack(node, encoding, order)
            _unpack(build, size, packed[node], encoding, order)
            kind = dtype_name(value_of(node).dtype)
            self.remark(root, f"saved in {encoding.bits} bit(s) an element instead of as {kind}")
        if packed:
            graph_module.graph.output_node().args = (tuple(packed.get(n, n) for n in results),)
            _hoist_work_for_backward(graph_module.graph, context.num_forward_outputs)
            backward.graph.lint()
            backward.recompile()
        return bool(packed)


def _may_change_layout(backward: GraphModule) -> bool:
    reads_strides = any("as_strided" in (torch_name(node) or "") for node in backward.graph.nodes)
    return current_context().compiler == "inductor" and not reads_strides


def _hoist_work_for_backward(graph: Graph, num_outputs: int | None) -> None:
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


def _rows_and_columns(build: Builder, size: Sequence[Any], per_word: int) -> tuple[Any, Any] | None:
    """A split of the dimensions that leaves long rows and little padding, if there is one."""
    lengths = example_sizes([value_of(length) for length in size])
    for split in range(len(size) - 1, 0, -1):
        rows, columns = math.prod(lengths[:split]), math.prod(lengths[split:])
        if columns >= VECTOR_LENGTH and (rows % per_word == 0 or rows >= 8 * per_word):
            return build.product(size[:split]), build.product(size[split:])
    return None


def _grid(build: Builder, size: Sequence[Any], per_word: int) -> tuple[Any, Any]:
    total = math.prod(example_sizes([value_of(length) for length in size]))
    if (grid := _rows_and_columns(build, size, per_word)) is not None:
        return grid
    is_static = all(isinstance(length, int) for length in size)
    columns = math.gcd(total, VECTOR_LENGTH) if is_static else 1
    return (total // columns if is_static else build.product(size)), columns


def _iota(build: Builder, length: Any, dtype: torch.dtype, step: int = 1) -> Node:
    device = value_of(build.origin).device
    options = {"start": 0, "step": step, "dtype": dtype, "device": device, "requires_grad": False}
    return build.call(prims.iota.default, length, **options)


def _pack(node: Node, encoding: Encoding, order: Sequence[int]) -> Node:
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


def _unpack(
    build: Builder, size: Sequence[Any], packed: Node, encoding: Encoding, order: Sequence[int]
) -> None:
    """Make backward's input the packed tensor, and hand its readers the original."""
    placeholder, per_word = build.origin, WORD_BITS // encoding.bits
    readers, dtype = list(placeholder.users), value_of(placeholder).dtype
    # The partitioner gave this node and its twin in forward one `meta`.
    placeholder.meta = placeholder.meta | {"val": value_of(packed)}
    placeholder.meta.pop("tensor_meta", None)
    size = [size[dim] for dim in order]
    rows, _ = _grid(build, size, per_word)
    row = _iota(build, rows, torch.int64)
    # Inductor would fold a division into its index arithmetic, and then fail on a clamped row.
    word = build.call(aten.bitwise_right_shift.Tensor_Scalar, row, per_word.bit_length() - 1)
    place = build.call(aten.bitwise_and.Scalar, row, per_word - 1)
    shift = build.call(aten.mul.Tensor, place, encoding.bits)
    shift = build.call(aten.unsqueeze.default, build.cast(shift, torch.int32), 1)
    values = build.call(aten._unsafe_index.Tensor, placeholder, [word])
    values = build.call(aten.bitwise_right_shift.Tensor, values, shift)
    if per_word > 1:
        values = build.call(aten.bitwise_and.Scalar, values, 2**encoding.bits - 1)
    if encoding.offset:
        values = build.call(aten.sub.Tensor, values, encoding.offset)
    values = (
        build.call(aten.ne.Scalar, values, 0) if dtype == torch.bool else build.cast(values, dtype)
    )
    values = build.permute(build.call(aten.view.default, values, size), inverse_order(order))
    for reader in readers:
        reader.replace_input_with(placeholder, values)
