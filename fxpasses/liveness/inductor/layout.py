"""Layouts that Inductor will choose and that example strides do not show."""

from collections.abc import Collection
from typing import Any

from torch.fx import GraphModule, Node

from ... import _torch
from ...graph.nodes import aten, reachable
from ...graph.strides import CHANNELS_LAST, is_dense_in
from ...graph.values import elements_of, example_sizes, tensor_of
from ...ops.registry import CONVOLUTION_KERNELS, POINTWISE, RESHAPES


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
    """For each convolution, the operands that Inductor first copies channels-last.

    `among` is for a backward graph: the inputs that forward saved as they came.
    """

    def is_copied(operand: Node) -> bool:
        if operand.op != "placeholder":
            return _is_reshaped(operand, is_shared=among is not None and len(operand.users) > 1)
        return is_copied_for_convolution(operand) and (among is None or operand in among)

    convolutions = (node for node in graph_module.graph.nodes if node in CONVOLUTION_KERNELS)
    found = {node: list(filter(is_copied, node.all_input_nodes)) for node in convolutions}
    return found if found and (among is not None or runs_channels_last(graph_module)) else {}


def channels_last_nodes(graph_module: GraphModule) -> set[Node]:
    """An estimate: the results of 2-D convolutions, and the images computed from them."""
    found: set[Node] = set()
    for node in graph_module.graph.nodes if runs_channels_last(graph_module) else ():
        batch_and_channels = _batch_and_channels(node)
        sources = [_batch_and_channels(n) for n in node.all_input_nodes if n in found]
        inherits = batch_and_channels in sources or (node.target is aten.cat.default and sources)
        if batch_and_channels and (node.target is aten.convolution.default or inherits):
            found.add(node)
    return found


def _batch_and_channels(node: Any) -> tuple[int, ...] | None:
    value = node.meta.get("val")
    tensor = tensor_of(value[0] if isinstance(value, tuple | list) and value else value)
    return example_sizes(tensor.shape[:2]) if tensor is not None and tensor.ndim == 4 else None


def _is_reshaped(image: Node, *, is_shared: bool) -> bool:
    """As an instance norm's is. Backward stores a shared one as traced before anything reads it."""
    chain = reachable([image], lambda n: n.all_input_nodes if is_shared and n in POINTWISE else ())
    reshapes = (n for n in chain if n in RESHAPES and elements_of(n) == elements_of(image))
    shapes = ((_batch_and_channels(n), _batch_and_channels(n.args[0])) for n in reshapes)
    return any(after not in (None, before) for after, before in shapes)
