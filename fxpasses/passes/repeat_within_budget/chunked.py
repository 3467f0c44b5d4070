"""Running a segment's wide stretches, such as its MLP, a chunk of rows at a time."""

from torch.fx import GraphModule, Node

from ... import _torch
from ...graph.builder import UnknownLength
from ...graph.nodes import example_sizes, value_of
from ...memory.tags import remove_waits
from ..chunk_cross_entropy.heads import has_one_weight, widens
from ..chunk_cross_entropy.outline import outline
from ..chunk_cross_entropy.regions import Refusal
from ..chunk_cross_entropy.restate import restated


def chunked(half: GraphModule, *, is_compiled: bool) -> GraphModule | None:
    """A copy with the same loops that make logits. None if no matmul can start one."""
    names = {node.name for node in half.graph.nodes if _starts_wide_rows(node)}
    while names:
        trial = _torch.graphs.copy_graph_module(half)
        remove_waits(trial.graph)  # Each would split a loop in two.
        try:
            heads = restated(trial.graph, [n for n in trial.graph.nodes if n.name in names])
            outline(trial.graph, heads, is_compiled=is_compiled)
        except Refusal as refusal:
            names = names - {head.name for head in refusal.heads} if refusal.heads else set()
        except UnknownLength:
            return None
        else:
            trial.recompile()
            return trial
    return None


def _starts_wide_rows(node: Node) -> bool:
    if str(node.target) not in ("aten.mm.default", "aten.addmm.default"):
        return False
    rows = value_of(node.args[-2])
    # A weight's gradient has a transposed left factor, and must exist whole.
    is_by_rows = example_sizes(rows.stride())[-1] == 1
    return is_by_rows and widens(rows, value_of(node)) and has_one_weight(node)
