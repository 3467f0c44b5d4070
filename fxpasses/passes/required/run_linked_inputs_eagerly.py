"""Leave to eager mode the writes that `safe_views` must pass on."""

import functools
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from ...ops.effects import effects_of
from ...runtime.linked_copies import any_linked, keeps_copies
from ..infra import Pass, context_of


class RunLinkedInputsEagerly(Pass):
    """A graph that writes runs uncompiled whenever an input is a copied view or its base."""

    def rewrite(self, graph_module: GraphModule) -> bool:
        context = context_of(graph_module)
        writer = next((node for node in graph_module.graph.nodes if effects_of(node).written), None)
        if writer is not None and graph_module is context.root:
            context.wrappers.append(functools.partial(_unless_linked, graph_module))
            if keeps_copies():  # Until then there is nothing to tell.
                self.remark(writer, "it writes, so the graph runs uncompiled on a copied view")
        return False


def _unless_linked(graph_module: GraphModule, compiled: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        return (graph_module if any_linked(args) else compiled)(*args)

    return run
