"""The rule for a graph that goes back to the user, and may then meet any strides."""

import operator
from collections.abc import Callable

import torch
from torch.fx import Graph, GraphModule, Node

from ...graph.aliases import Aliases
from ...graph.builder import Builder, refresh_value
from ...graph.nodes import is_operator, tensor_of, torch_name, value_of
from ...graph.strides import describe_layout, merges_dimensions
from ...graph.views import as_view_call, is_forbidden

aten = torch.ops.aten

ALWAYS_CONTIGUOUS = {"mm", "addmm", "bmm", "baddbmm", "linear"}
ALWAYS_CONTIGUOUS |= {"zeros", "ones", "full", "arange", "rand", "randn", "eye"}


def mend_views(graph_module: GraphModule, remark: Callable[..., None]) -> bool:
    graph = graph_module.graph
    settled = _settled_layouts(graph)
    at_risk = [node for node in graph.nodes if is_forbidden(node) or _may_fail(node, settled)]
    if not at_risk:
        return False
    aliases = Aliases(graph_module)
    hazards = {node: aliases.copy_hazard(node, node.args[0]) for node in at_risk}
    for node, hazard in hazards.items():
        if hazard is not None:
            remark(node, f"a copy could lose a write: {hazard}", applied=False)
        elif is_forbidden(node):
            remark(node, f"copied: {describe_layout(value_of(node.args[0]))} forbid this view")
            _copy_operand(node)
        else:
            remark(node, "now reshape, which copies at run time only if the strides forbid a view")
            _to_reshape(node)
    return None in hazards.values()


def _is_contiguous(node: Node) -> bool:
    name, memory_format = torch_name(node), node.kwargs.get("memory_format")
    if name == "contiguous":
        return memory_format in (None, torch.contiguous_format)
    if name == "clone":
        return memory_format is torch.contiguous_format
    return name in ALWAYS_CONTIGUOUS and "out" not in node.kwargs


def _settled_layouts(graph: Graph) -> set[Node]:
    """The nodes whose strides are the same whatever the strides of the graph's inputs."""
    settled: set[Node] = set()
    for node in graph.nodes:
        follows_inputs = (
            node.target in (operator.getitem, aten._unsafe_view.default)
            or getattr(node.target, "is_view", False)
            or torch.Tag.pointwise in getattr(node.target, "tags", ())
        )
        tensors = (n for n in node.all_input_nodes if not isinstance(value_of(n), torch.SymInt))
        if _is_contiguous(node) or (
            follows_inputs and value_of(node) is not None and settled.issuperset(tensors)
        ):
            settled.add(node)
    return settled


def _may_fail(node: Node, settled: set[Node]) -> bool:
    view = as_view_call(node)
    if view is None or view.base in settled:
        return False
    base, shape = tensor_of(view.base), view.example_shape()
    if base is None:
        return value_of(view.base) is None
    return shape is None or merges_dimensions(base, shape)


def _copy_operand(node: Node) -> None:
    node.update_arg(0, Builder(node).contiguous_copy(node.all_input_nodes[0]))
    if is_operator(node):
        refresh_value(node)


def _to_reshape(node: Node) -> None:
    name = "reshape_as" if torch_name(node) == "view_as" else "reshape"
    node.target = name if node.op == "call_method" else getattr(aten, name).default
    node.args, node.kwargs = (*node.args, *node.kwargs.values()), {}
