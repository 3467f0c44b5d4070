"""Copy a tensor before a view that its strides forbid."""

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from ...graph.builder import Builder
from ...graph.meta import TRACED_COPY
from ...graph.nodes import aten, calls_of
from ...graph.strides import describe_layout, forbids_view
from ...graph.values import tensor_of
from ..infra import Pass, context_of
from . import escaping, existing, tracing

# Operator: how many trailing dimensions of its first operand it keeps when it merges the rest.
MERGES_BATCH = {aten.linalg_matrix_exp.default: 2}


class ContiguousBeforeView(Pass):
    """Insert a contiguous copy before a view whose strides forbid it, and only then.

    1. While AOTAutograd traces, a decomposition makes the copy (`tracing`). It sits below
       functionalization, so writes inside the graph survive.
    2. If a copied view leaves that graph beside its base, the base gets a layout that allows the
       view, and the two alias again. An output gets the layout that Dynamo promised (`escaping`).
    3. A kernel that views its own operand gets it contiguous.
    4. In a graph that goes back to the user, the view becomes `reshape` wherever the strides
       depend on the inputs (`existing`).

    It leaves `view(dtype)` alone. Where a copy would lose a write it raises `UnsafeRewriteError`
    while compiling, and declines in a graph that goes back to the user.
    """

    stage = "joint"

    def decompositions(self) -> dict[Any, Callable[..., Any]]:
        return tracing.decompositions()

    def rewrite(self, graph_module: GraphModule) -> bool:
        context = context_of(graph_module)
        if context.compiler is None:
            return existing.mend_views(graph_module, self.remark)
        tracing.refuse_overlapping_writes(graph_module)
        graph, is_outermost = graph_module.graph, graph_module is context.root
        restored = is_outermost and escaping.restore_layouts(graph, context, self.remark)
        copies = {n: n.meta[TRACED_COPY] for n in graph.nodes if tracing.is_traced_copy(n)}
        for node, copy in copies.items():
            self.remark(node, copy.reason, source=copy.source)
        pinned = _pin_operands(graph_module, context.compiler, self.remark)
        return restored or pinned or bool(copies)


def _pin_operands(graph_module: GraphModule, compiler: str, remark: Callable[..., None]) -> bool:
    """Hand each such kernel a contiguous operand, whatever layout Inductor would choose."""
    modified = False
    for op, kept in MERGES_BATCH.items():
        for node in calls_of(graph_module.graph, op):
            operand = node.all_input_nodes[0]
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
