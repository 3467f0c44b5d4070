"""The rule for a graph that goes back to the user, and may then meet any strides."""

import operator
from collections.abc import Callable, Iterable

import torch
from torch.fx import Graph, GraphModule, Node

from ...graph.builder import Builder, refresh_value
from ...graph.nodes import aten, data_users, is_operator, reachable, torch_name
from ...graph.storage import is_view
from ...graph.strides import as_view_call, describe_layout, is_forbidden, merges_dimensions
from ...graph.values import tensor_of, value_of
from ...ops.effects import effects_of
from ...ops.registry import CONTIGUOUS, POINTWISE


def mend_views(graph_module: GraphModule, remark: Callable[..., None]) -> bool:
    graph = graph_module.graph
    settled = _settled_layouts(graph)
    at_risk = [node for node in graph.nodes if is_forbidden(node) or _may_fail(node, settled)]
    if not at_risk:
        return False
    aliases = _Aliases(graph_module)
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
    return node in CONTIGUOUS and "out" not in node.kwargs


def _settled_layouts(graph: Graph) -> set[Node]:
    """The nodes whose strides are the same whatever the strides of the graph's inputs."""
    settled: set[Node] = set()
    for node in graph.nodes:
        follows_inputs = node.target is operator.getitem or is_view(node) or node in POINTWISE
        tensors = (n for n in node.all_input_nodes if not isinstance(value_of(n), torch.SymInt))
        is_derived = follows_inputs and value_of(node) is not None and settled.issuperset(tensors)
        if is_derived or _is_contiguous(node):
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


class _Aliases:
    """Which nodes of one graph may share memory, and which nodes write to it."""

    def __init__(self, graph_module: GraphModule) -> None:
        nodes = list(graph_module.graph.nodes)
        self._inputs = [node for node in nodes if node.op in ("placeholder", "get_attr")]
        self._links: dict[Node, list[Node]] = {node: [] for node in nodes}
        self._writers: dict[Node, list[Node]] = {node: [] for node in nodes}
        for node in nodes:
            effects = effects_of(node)
            for source in effects.aliased:
                self._links[source].append(node)
                self._links[node].append(source)
            for target in effects.written:
                self._writers[target].append(node)

    def copy_hazard(self, view: Node, base: Node) -> str | None:
        """Why copying `base` at `view` could lose a write, or None if it cannot."""
        copied = self._family([view], cut={view, base})
        if base in copied or any(self._writers[node] for node in copied):
            return "the view is written to"
        originals = self._family([base], cut={view, base})
        is_input = not originals.isdisjoint(self._inputs)
        if is_input:
            # The caller may pass aliases of one tensor as several inputs.
            originals = self._family([base, *self._inputs], cut={view, base}) - copied
        end = max((user for node in copied for user in data_users(node)), default=view)
        if any(view < writer <= end for node in originals for writer in self._writers[node]):
            return "its base is written to while the view is in use"
        if _is_returned(copied) and (is_input or _is_returned(originals)):
            return "the view is returned, and the caller can reach its base"
        return None

    def _family(self, seeds: list[Node], cut: set[Node]) -> set[Node]:
        """Everything that may alias a seed, were the two nodes of `cut` not linked."""
        return {*reachable(seeds, lambda node: (n for n in self._links[node] if {node, n} != cut))}


def _is_returned(family: Iterable[Node]) -> bool:
    return any(user.op == "output" for node in family for user in node.users)
