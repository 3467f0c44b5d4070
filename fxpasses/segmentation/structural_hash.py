"""Keys that are equal for nodes, or graphs, that compute the same from different tensors."""

from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .. import _torch
from ..graph.nodes import attribute
from ..graph.values import tensor_of, value_of
from ..ops.registry import op_name

# Generated code may rely on a weight's address being a multiple of this.
ALIGNMENT = 16


def call_hash(node: Node, owner: GraphModule) -> Hashable:
    """What the node calls, with which constants, and the shapes that come of it."""

    def attribute_key(operand: Node) -> Hashable:
        value = attribute(owner, operand.target)
        if not isinstance(value, GraphModule):
            return id(value)
        return structural_hash(value.graph, value), _torch.dynamo.checkpoint_policy(value)

    given = node.args, _torch.dynamo.keywords_of(node)
    constants = repr(torch.fx.map_arg(given, lambda _: "node"))
    attributes = tuple(attribute_key(n) for n in node.all_input_nodes if n.op == "get_attr")
    results = tuple(map(_shape_key, _torch.pytree.tree_leaves(value_of(node))))
    return node.target, constants, attributes, results, repr(node.meta.get("custom"))


def repeat_hash(node: Node, owner: GraphModule) -> Hashable:
    """Blocks that differ only in their masks are repeats, though each kind is compiled apart."""
    takes_mask = op_name(node) in ("fxpasses.attention", "fxpasses.whole_mask")
    return node.target if takes_mask else call_hash(node, owner)


def structural_hash(graph: Graph, owner: GraphModule) -> Hashable:
    """`owner` holds the graph's attributes."""
    number = {node: i for i, node in enumerate(graph.nodes)}

    def key(node: Node) -> Hashable:
        if node.op == "placeholder":
            return _input_key(value_of(node)), repr(node.meta.get("tensor_dict"))
        operands: list[Node] = []
        torch.fx.map_arg((node.args, node.kwargs), operands.append)
        return call_hash(node, owner), tuple(number[operand] for operand in operands)

    return tuple(key(node) for node in graph.nodes if node.op != "get_attr")


def _shape_key(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.is_nested or tuple(map(_torch.sizes.expression, value.shape))
    is_size = isinstance(value, int | torch.SymInt)
    return _torch.sizes.expression(value) if is_size else type(value).__name__


def _input_key(value: Any) -> Hashable:
    if not isinstance(value, torch.Tensor):
        return _shape_key(value)
    if tensor_of(value) is None:
        return id(value)
    parts: Hashable = ()
    if _torch.is_wrapper_subclass(type(value)):
        names, settings = value.__tensor_flatten__()  # type: ignore[attr-defined]
        parts = repr(settings), *(_input_key(getattr(value, name)) for name in names)
    offset = _torch.sizes.expression(value.storage_offset()) * value.element_size()
    layout = tuple(map(_torch.sizes.expression, value.stride())), offset % ALIGNMENT
    flags = value.requires_grad, value.is_conj(), value.is_neg()
    return type(value), _shape_key(value), layout, value.device, flags, parts
