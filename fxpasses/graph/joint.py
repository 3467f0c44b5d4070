"""Which nodes of a joint graph belong to backward, and which tensors forward saves for it."""

from collections.abc import Collection, Iterable

from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from .. import _torch
from .nodes import (
    ancestors,
    data_users,
    input_index,
    inputs_of,
    is_collective,
    is_mutable,
    is_operator,
    outputs,
    reachable,
    reads_only_metadata,
)
from .storage import is_view, readers_of, view_root
from .values import tensor_nodes


def is_tangent(node: Node) -> bool:
    """Whether the node is the gradient of an output, as AOTAutograd names it."""
    return node.op == "placeholder" and str(node.target).startswith("tangents")


def is_gradient_formula(node: Node) -> bool:
    """Whether eager mode's backward runs it, though it may need no gradient."""
    return "backward" in node.meta.get("partitioner_tag", "")


def is_to_be_recomputed(node: Node) -> bool:
    """Whether a checkpoint, or a pass, has told the partitioner not to save `node`."""
    policies = CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE
    return node.meta.get("recompute") in policies


def gradient_nodes(graph: Graph) -> dict[Node, None]:
    """The nodes that cannot run before backward does, in order.

    A joint graph that AOTAutograd did not make has no tangents. There backward starts at the
    operators that are named for it.
    """
    named = any(is_tangent(node) for node in inputs_of(graph))
    found: dict[Node, None] = {}
    for node in graph.nodes:
        starts = is_tangent(node) if named else is_operator(node) and "backward" in str(node.target)
        starts = starts or node.meta.get("partitioner_tag") == "must_be_in_backward"
        if node.op != "output" and (starts or any(n in found for n in node.all_input_nodes)):
            found[node] = None
    return found


def forward_nodes(graph: Graph, num_outputs: int | None) -> set[Node]:
    """The nodes of a joint graph that forward's own results and effects need."""
    backward, results = gradient_nodes(graph), outputs(graph)[:num_outputs]
    early = (node for node in graph.nodes if node.op == "call_function" and node not in backward)
    # The partitioner runs a collective in forward unless it has to wait for a gradient.
    effects = (n for n in early if is_collective(n) or not (n.users or reads_only_metadata(n)))
    return ancestors([*(node for node in results if isinstance(node, Node)), *effects])


def inputs_at(graph: Graph, indices: Collection[int | None]) -> list[Node]:
    """The inputs of AOTAutograd's graph that stand for these of the traced graph."""
    inputs = (n for n in inputs_of(graph) if input_index(n) is not None and not is_tangent(n))
    return [node for node in inputs if input_index(node) in indices]


def user_outputs(graph: Graph) -> dict[int, Node]:
    """The outputs of AOTAutograd's graph, by their indices among the traced graph's."""
    pairs = zip(_torch.tracing.user_output_indices(graph), outputs(graph), strict=False)
    return {index: node for index, node in pairs if index is not None and isinstance(node, Node)}


def outputs_at(graph: Graph, indices: Collection[int]) -> list[Node]:
    return [node for index, node in user_outputs(graph).items() if index in indices]


def mutated_inputs(graph: Graph) -> set[Node]:
    """The inputs of a joint graph that it, or AOTAutograd after it, writes to."""
    results = graph.output_node().meta.get("desc") or ()
    returned = [result.mutated_input for result in results if hasattr(result, "mutated_input")]
    written = [node.args[0] for node in graph.nodes if is_mutable(node) and node.args]
    inputs = inputs_of(graph)
    return {node for node in inputs if node.meta.get("desc") in returned or node in written}


def saved_by_forward(forward: GraphModule, num_outputs: int) -> list[Node]:
    """One node for each block of memory."""
    return list(dict.fromkeys(map(view_root, tensor_nodes(outputs(forward.graph)[num_outputs:]))))


def first_reader(node: Node, among: Collection[Node]) -> Node | None:
    """The first of `among` that computes with `node`, looking through views."""
    return next((reader for reader in readers_of(node) if reader in among), None)


def gradient_reader(nodes: Iterable[Node], backward: Collection[Node]) -> Node | None:
    """The nearest node of `backward` that reads `nodes`, or what is recomputed from them."""
    later = (node for node in reachable(nodes, data_users) if not is_view(node))
    return next((node for node in later if node in backward or is_gradient_formula(node)), None)
