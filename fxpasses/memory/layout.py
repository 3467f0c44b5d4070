"""Layouts that Inductor will choose and that example strides do not show."""

from collections.abc import Collection

import torch
from torch.fx import GraphModule, Node

from .. import _torch
from ..graph.nodes import example_sizes, tensor_of
from ..graph.strides import CHANNELS_LAST, is_dense_in

aten = torch.ops.aten


def runs_channels_last(graph_module: GraphModule) -> bool:
    """Whether Inductor will run this training graph's 2-D convolutions channels-last."""
    return _torch.GraphLowering.decide_layout_opt(graph_module, is_inference=False)


def is_copied_for_convolution(operand: Node) -> bool:
    """Whether `operand` is an input that a channels-last convolution cannot take as it is."""
    tensor = tensor_of(operand)
    if operand.op != "placeholder" or tensor is None or tensor.ndim != 4:
        return False
    return not is_dense_in(tensor, CHANNELS_LAST)


def relaid_operands(
    graph_module: GraphModule, among: Collection[Node] | None = None
) -> dict[Node, list[Node]]:
    """For each convolution, the inputs of the graph that Inductor first copies channels-last.

    `among` is for a backward graph: the inputs that forward saved as they came.
    """
    graph = graph_module.graph
    kinds = (aten.convolution.default, aten.convolution_backward.default)
    found = {
        node: [
            operand
            for operand in node.all_input_nodes
            if is_copied_for_convolution(operand) and (among is None or operand in among)
        ]
        for kind in kinds
        for node in graph.find_nodes(op="call_function", target=kind)
    }
    return found if found and (among is not None or runs_channels_last(graph_module)) else {}


def channels_last_nodes(graph_module: GraphModule) -> set[Node]:
    """An estimate: the results of 2-D convolutions, and the images computed from them."""
    found: set[Node] = set()
    for node in graph_module.graph.nodes if runs_channels_last(graph_module) else ():
        batch_and_channels = _batch_and_channels(node)
        inherits = any(
            source in found and _batch_and_channels(source) == batch_and_channels
            for source in node.all_input_nodes
        )
        starts = node.target is aten.convolution.default or (
            node.target is aten.cat.default and not found.isdisjoint(node.all_input_nodes)
        )
        if batch_and_channels and (starts or inherits):
            found.add(node)
    return found


def _batch_and_channels(node: Node) -> tuple[int, ...] | None:
    value = node.meta.get("val")
    tensor = tensor_of(value[0] if isinstance(value, tuple | list) and value else value)
    return example_sizes(tensor.shape[:2]) if tensor is not None and tensor.ndim == 4 else None
