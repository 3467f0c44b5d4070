"""Keeping one form wherever a joint graph holds two."""

from collections.abc import Callable, Collection

import torch
from torch.fx import GraphModule, Node

from ... import _torch
from ...graph.builder import Builder
from ...graph.nodes import value_of

# The site of a `fork` whose second result stands for an output that left the graph detached.
RETURNED = -1


def sites(graph_module: GraphModule) -> list[int]:
    return sorted({_site(node) for node in _markers(graph_module, "either")} - {RETURNED})


def keep_forms(graph_module: GraphModule, offered: Collection[int]) -> None:
    """Keep the offered form at these sites, and the user's at the others."""
    _resolve(graph_module, lambda node: node.all_input_nodes[_site(node) in offered])


def as_written(graph_module: GraphModule) -> GraphModule:
    """A copy of the joint graph as it would have been without any offer."""

    def users_form(node: Node) -> Node:
        gradient = node.all_input_nodes[0]
        if _site(node) != RETURNED:
            return gradient
        with node.graph.inserting_after(node.graph.find_nodes(op="placeholder")[-1]):
            tangent = node.graph.placeholder("tangents_returned")
        tangent.meta.update(val=value_of(node), desc=None)
        return Builder(node).call(torch.ops.aten.add.Tensor, tangent, gradient)

    copy = _torch.graphs.copy_graph_module(graph_module)
    _resolve(copy, users_form)
    return copy


def _resolve(graph_module: GraphModule, chosen: Callable[[Node], Node]) -> None:
    forks, joins = _markers(graph_module, "fork"), _markers(graph_module, "either")
    for node in forks:
        for result in list(node.users):
            result.replace_all_uses_with(node.all_input_nodes[0])
    for node in joins:
        node.replace_all_uses_with(_kept(node, chosen))
    if forks or joins:
        graph_module.graph.eliminate_dead_code()


def _kept(node: Node, chosen: Callable[[Node], Node]) -> Node:
    # Both forms may have come to the same node, as a bias's gradient can.
    return node.all_input_nodes[0] if len(node.all_input_nodes) == 1 else chosen(node)


def _markers(graph_module: GraphModule, name: str) -> list[Node]:
    full = f"fxpasses.{name}.default"
    return [node for node in graph_module.graph.nodes if str(node.target) == full]


def _site(marker: Node) -> int:
    site = marker.args[-1]
    assert isinstance(site, int)
    return site
