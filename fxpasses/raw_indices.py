"""Backward kernels that read their indices as contiguous memory, whatever the strides say."""

import torch
from torch.fx import GraphModule

from .analysis.nodes import arguments, graph_modules
from .passes.builder import Builder, reroute

aten = torch.ops.aten

KERNELS = (
    aten.adaptive_max_pool3d_backward.default,
    aten.fractional_max_pool2d_backward.default,
    aten.fractional_max_pool3d_backward.default,
)


def make_indices_contiguous(graph_module: GraphModule, may_change_layout: bool) -> None:
    """Eager's forward always makes them so, but after a rewrite Inductor may not."""
    for module in graph_modules(graph_module):
        graph = module.graph
        nodes = [n for op in KERNELS for n in graph.find_nodes(op="call_function", target=op)]
        for node in nodes:
            build, indices = Builder(node), arguments(node)["indices"]
            copy = build.contiguous_copy(indices)
            reroute([node], indices, build.with_fixed_strides(copy) if may_change_layout else copy)
        if nodes:
            module.recompile()
