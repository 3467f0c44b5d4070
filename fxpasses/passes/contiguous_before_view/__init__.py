"""Copy a tensor before a view that its strides forbid."""

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from ...pipeline import JointContext, JointPass
from . import escaping, existing, kernels, tracing


class ContiguousBeforeView(JointPass):
    """Insert a contiguous copy before a view whose strides forbid it, and only then.

    1. While AOTAutograd traces, a decomposition makes the copy (`tracing`). It sits below
       functionalization, so writes inside the graph survive.
    2. If a copied view leaves that graph beside its base, the base gets a layout that allows the
       view, and the two alias again. An output gets the layout that Dynamo promised (`escaping`).
    3. A kernel that views its own operand gets it contiguous (`kernels`).
    4. In a graph that goes back to the user, the view becomes `reshape` wherever the strides
       depend on the inputs (`existing`).

    It leaves `view(dtype)` alone. Where a copy would lose a write it raises `UnsafeRewriteError`
    while compiling, and declines in a graph that goes back to the user.
    """

    def decompositions(self) -> dict[Any, Callable[..., Any]]:
        return dict(tracing.DECOMPOSITIONS)

    def run(self, graph_module: GraphModule, context: JointContext) -> bool:
        if context.compiler is None:
            return existing.mend_views(graph_module, self.remark)
        tracing.refuse_overlapping_writes(graph_module)
        is_outermost = graph_module is context.root
        restored = is_outermost and escaping.restore_layouts(
            graph_module.graph, context, self.remark
        )
        copies = tracing.traced_copies(graph_module.graph)
        for node, copy in copies.items():
            self.remark(node, copy.reason, source=copy.source)
        pinned = kernels.pin_operands(graph_module, context.compiler, self.remark)
        return restored or pinned or bool(copies)
