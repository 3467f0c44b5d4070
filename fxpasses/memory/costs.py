"""What operators cost in time, and so which of them backward may repeat."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from .. import _torch
from ..graph.meta import WORK
from ..graph.nodes import (
    arguments,
    example_sizes,
    is_operator,
    is_random,
    nbytes,
    tensor_of,
    value_of,
)
from ..graph.storage import is_view, tensors_in
from .device import constants_for, constants_of

aten = torch.ops.aten

MATMULS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.mv, aten.addmv}
PRODUCTS = MATMULS | {aten.convolution, aten.convolution_backward}
# Each has its query and then its key first, as [batch, heads, length, width].
ATTENTION = {
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_cudnn_attention,
}
ATTENTION_BACKWARD = {getattr(aten, f"{op.__name__}_backward") for op in ATTENTION}

# These read only as much as they return.
GATHERS = {aten.embedding, aten.index, aten._unsafe_index, aten.gather}
# Beyond those that PyTorch's own partitioner may repeat. Each only moves memory.
ALSO_CHEAP = {aten.cat, aten.constant_pad_nd, aten.embedding, aten._unsafe_index}
ALSO_CHEAP |= {aten.slice_scatter, aten.select_scatter, aten.repeat, aten.avg_pool2d}

# For this package's operators, by full name: their count, from their arguments' example values.
MULTIPLICATIONS: dict[str, Callable[[Mapping[str, Any]], int]] = {}


def cheap_nodes(graph: Graph) -> set[Node]:
    """The nodes that cost about as much as reading their operands, and give the same bits again."""
    cheap = set(filter(is_cheap, graph.nodes))
    attention = [node for node in graph.nodes if _is_repeatable_attention(node)]
    total = sum(map(multiplications, graph.nodes)) if attention else 0
    if sum(map(multiplications, attention)) <= constants_of(graph).most_attention_share * total:
        cheap.update(attention)
    return cheap


def bytes_passed_over(node: Node) -> int:
    """The price of a cheap operator: its largest tensor."""
    tensors = map(tensor_of, (node, *(() if packet_of(node) in GATHERS else node.all_input_nodes)))
    return max((nbytes(tensor) for tensor in tensors if tensor is not None), default=0)


def work(node: Node) -> int:
    """The time that a node takes, as that of so many multiplications."""
    if node.op != "call_function" or node.target is operator.getitem or is_view(node):
        return 0
    if WORK in node.meta:
        return node.meta[WORK]
    tensors = tensors_in([node])
    per_byte = constants_for(tensors[0].device).multiplications_per_byte if tensors else 0
    return multiplications(node) + per_byte * bytes_passed_over(node)


def multiplications(node: Node) -> int:
    """Those of matrix products, convolutions and fused attention. Others count for none."""
    packet = packet_of(node)
    if packet in MATMULS:
        inner = value_of(node.args[-2]).shape[-1]
        return math.prod(example_sizes([*value_of(node).shape, inner]))
    if packet in PRODUCTS:
        call = arguments(node)
        image = call["input"] if call["transposed"] else call.get("grad_output", node)
        sizes = [*value_of(image).shape, *value_of(call["weight"]).shape[1:]]
        return sum(call.get("output_mask", [True])[:2]) * math.prod(example_sizes(sizes))
    if packet in ATTENTION or packet in ATTENTION_BACKWARD:
        query, key = (value_of(arguments(node)[name]).shape for name in ("query", "key"))
        # Backward computes the scores again, and then four products.
        return (2 if packet in ATTENTION else 5) * math.prod(example_sizes([*query, key[-2]]))
    rule = MULTIPLICATIONS.get(str(packet))
    return rule(torch.fx.map_arg(arguments(node), value_of)) if rule else 0


def factors_of(node: Node) -> list[Node]:
    """The two operands that a matmul or a convolution multiplies, which leaves out a bias."""
    packet = packet_of(node)
    given = (
        node.args[-2:] if packet in MATMULS else node.args[:2] if packet is aten.convolution else ()
    )
    return [operand for operand in given if isinstance(operand, Node)]


def packet_of(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _is_repeatable_attention(node: Node) -> bool:
    return packet_of(node) in ATTENTION and arguments(node)["dropout_p"] == 0


def is_cheap(node: Node) -> bool:
    if node.target is operator.getitem or is_view(node):
        return True
    if not is_operator(node) or _torch.operators.schema(node.target).is_mutable:
        return False
    op: Any = node.target
    if is_random(node) or _crosses_devices(node):
        return False
    is_pointwise = op.namespace in ("aten", "prims") and torch.Tag.pointwise in op.tags
    return is_pointwise or op.overloadpacket in _listed_as_cheap()


@functools.cache
def _listed_as_cheap() -> set[object]:
    return {*_torch.partitioner_op_list().recomputable_ops, *ALSO_CHEAP}


def _crosses_devices(node: Node) -> bool:
    values = [value_of(n) for n in (node, *node.all_input_nodes)]
    return len({v.device for v in values if isinstance(v, torch.Tensor) and v.ndim}) > 1
