"""Kernels that call `view` on an operand themselves, where no graph shows it."""

from collections.abc import Callable

import torch
from torch.fx import GraphModule

from ...graph.builder import Builder
from ...graph.nodes import tensor_of
from ...graph.strides import describe_layout, forbids_view

aten = torch.ops.aten

# Operator: how many trailing dimensions of its first operand it keeps when it merges the rest.
MERGES_BATCH = {aten.linalg_matrix_exp.default: 2}


def pin_operands(graph_module: GraphModule, compiler: str, remark: Callable[..., None]) -> bool:
    """Hand each such kernel a contiguous operand, whatever layout Inductor would choose."""
    modified = False
    for op, kept in MERGES_BATCH.items():
        for node in graph_module.graph.find_nodes(op="call_function", target=op):
            operand = node.args[0]
            tensor = tensor_of(operand)
            if tensor is None or tensor.ndim < kept + 2:
                continue
            build = Builder(node)
            if forbids_view(tensor, [-1, *tensor.shape[-kept:]]):
                reason = f"copied: {describe_layout(tensor)} forbid the view inside {op}"
                operand = build.contiguous_copy(operand)
            elif compiler == "inductor":
                reason = f"layout fixed at {describe_layout(tensor)} for the view inside {op}"
            else:
                continue
            if compiler == "inductor":
                operand = build.with_fixed_strides(operand)
            node.update_arg(0, operand)
            remark(node, reason)
            modified = True
    return modified
