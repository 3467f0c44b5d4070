"""The operators of a mixture of experts, in forms that run along the rows in their sorted order."""

from torch.fx import Node

from ...graph.builder import Builder
from ...graph.nodes import maker_of
from ...runtime.tiles.products import grouped_mm
from .resize import laid_out_as


def grouped_gradient(build: Builder, node: Node) -> Node:
    """The rows' gradient goes along the rows and the weight's is a sum, so each gets a call."""
    rows, weight, ends, gradient = maker_of(node).args
    assert isinstance(rows, Node) and isinstance(weight, Node)
    is_weights = node.args[1] == 1
    factors = (
        (build.permute(rows, [1, 0]), gradient)
        if is_weights
        else (gradient, build.permute(weight, [0, 2, 1]))
    )
    return laid_out_as(build, build.call(grouped_mm(), *factors, ends), node)
