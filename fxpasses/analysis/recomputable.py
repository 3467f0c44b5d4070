"""Which forward operators backward may repeat."""

import math
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from .. import _torch
from .nodes import example_sizes, is_operator, is_random, value_of
from .saved import is_view

aten = torch.ops.aten

# Beyond those that PyTorch's own partitioner may repeat. Each only moves memory.
ALSO_CHEAP = {aten.cat, aten.constant_pad_nd, aten.embedding, aten._unsafe_index}
ALSO_CHEAP |= {aten.slice_scatter, aten.select_scatter, aten.repeat, aten.avg_pool2d}

# These draw no random numbers, and need nothing from an earlier call.
ATTENTION = {aten._scaled_dot_product_flash_attention_for_cpu.default}
MOST_ATTENTION_SHARE = 0.03


def cheap_nodes(graph: Graph) -> set[Node]:
    """The nodes that cost about as much as reading their operands, and give the same bits again."""
    listed = _torch.partitioner_op_list().recomputable_ops
    cheap = {node for node in graph.nodes if _is_cheap(node, listed)}
    attention = [node for node in graph.nodes if node.target in ATTENTION]
    work = sum(map(_multiplications, graph.nodes)) if attention else 0
    if sum(map(_multiplications, attention)) <= MOST_ATTENTION_SHARE * work:
        cheap.update(attention)
    return cheap


def _is_cheap(node: Node, listed: set[object]) -> bool:
    if node.target is operator.getitem or is_view(node):
        return True
    if not is_operator(node) or _torch.schema(node.target).is_mutable:
        return False
    op: Any = node.target
    if is_random(node) or _crosses_devices(node):
        return False
    is_pointwise = op.namespace in ("aten", "prims") and torch.Tag.pointwise in op.tags
    return is_pointwise or op.overloadpacket in listed or op.overloadpacket in ALSO_CHEAP


def _crosses_devices(node: Node) -> bool:
    values = [value_of(n) for n in (node, *node.all_input_nodes)]
    return len({v.device for v in values if isinstance(v, torch.Tensor) and v.ndim}) > 1


def _multiplications(node: Node) -> int:
    """A lower bound, which counts matrix products and fused attention alone."""
    if node.target in (aten.mm.default, aten.bmm.default, aten.addmm.default):
        inner = value_of(node.args[-1]).shape[-2]
        return math.prod(example_sizes([*value_of(node).shape, inner]))
    if node.target in ATTENTION:
        query, key = (value_of(operand).shape for operand in node.args[:2])
        return 2 * math.prod(example_sizes([*query, key[-2]]))
    return 0
