"""Which nodes belong to backward, and which tensors forward saves for it."""

from collections.abc import Collection, Iterable

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from .. import _torch
from .nodes import (
    data_users,
    input_index,
    is_collective,
    is_operator,
    outputs,
    reads_only_metadata,
    tensor_of,
)
from .storage import is_view, view_root


def is_tangent(node: Node) -> bool:
    """Whether the node is the gradient of an output, as AOTAutograd names it."""
    return node.op == "placeholder" and str(node.target).startswith("tangents")


def is_to_be_rebuilt(node: Node) -> bool:
    """Whether a checkpoint, or a pass, has told the partitioner not to save `node`."""
    policies = CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE
    return node.meta.get("recompute") in policies


def gradient_nodes(graph: Graph) -> dict[Node, None]:
    """The nodes that cannot run before backward does, in order.

    A joint graph that AOTAutograd did not make has no tangents. There backward starts at the
    operators that are named for it.
    """
    named = any(is_tangent(node) for node in graph.find_nodes(op="placeholder"))
    found: dict[Node, None] = {}
    for node in graph.nodes:
        starts = is_tangent(node) if named else is_operator(node) and "backward" in str(node.target)
        starts = starts or node.meta.get("partitioner_tag") == "must_be_in_backward"
        if node.op != "output" and (starts or any(n in found for n in node.all_input_nodes)):
            found[node] = None
    return found


def forward_nodes(graph: Graph, num_outputs: int | None) -> set[Node]:
    """The nodes of a joint graph that forward's own results and effects need."""
    backward = gradient_nodes(graph)
    pending = [node for node in outputs(graph)[:num_outputs] if isinstance(node, Node)]
    pending += [
        n
        for n in graph.nodes
        if n.op == "call_function"
        and n not in backward
        # The partitioner runs a collective in forward unless it has to wait for a gradient.
        and (is_collective(n) or not (n.users or reads_only_metadata(n)))
    ]
    return ancestors(pending)


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """`nodes`, and all that they are computed from."""
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def inputs_at(graph: Graph, indices: Collection[int | None]) -> list[Node]:
    """The inputs of AOTAutograd's graph that stand for these of the traced graph."""
    inputs = (node for node in graph.find_nodes(op="placeholder") if not is_tangent(node))
    return [
        node for node in inputs if (index := input_index(node)) is not None and index in indices
    ]


def outputs_at(graph: Graph, indices: Collection[int]) -> list[Node]:
    """The same for outputs."""
    pairs = zip(_torch.tracing.user_output_indices(graph), outputs(graph), strict=False)
    return [node for index, node in pairs if index in indices and isinstance(node, Node)]


def mutated_inputs(graph: Graph) -> set[Node]:
    """The inputs of a joint graph that it, or AOTAutograd after it, writes to."""
    inputs = graph.find_nodes(op="placeholder")
    results = graph.output_node().meta.get("desc") or ()
    returned = [result.mutated_input for result in results if hasattr(result, "mutated_input")]
    return {
        node
        for node in inputs
        if node.meta.get("desc") in returned
        or any(_is_mutable(user) and user.args[0] is node for user in node.users)
    }


def _is_mutable(node: Node) -> bool:
    return is_operator(node) and _torch.operators.schema(node.target).is_mutable


def first_reader(node: Node, among: Collection[Node] | None = None) -> Node | None:
    """The first operation that computes with `node`, looking through views."""
    pending = [node]
    while pending:
        for user in data_users(pending.pop(0)):
            if is_view(user):
                pending.append(user)
            elif user.op != "output" and (among is None or user in among):
                return user
    return None


def gradient_reader(nodes: Iterable[Node], backward: Collection[Node]) -> Node | None:
    """The nearest node of `backward` that reads `nodes`, or something that is rebuilt from them."""
    reached = list(nodes)
    seen = set(reached)
    for node in reached:
        for user in data_users(node):
            is_backward = user in backward or user.meta.get("partitioner_tag") == "is_backward"
            if is_backward and not is_view(user):
                return user
            if user not in seen:
                seen.add(user)
                reached.append(user)
    return None


def saved_by_forward(forward: GraphModule, num_outputs: int) -> list[Node]:
    """One node for each block of memory that a split forward graph hands to backward."""
    return _distinct_roots(outputs(forward.graph)[num_outputs:])


def saved_in_joint(graph: Graph) -> list[Node]:
    """The same for a joint graph that runs as it stands, recomputing nothing."""
    backward = gradient_nodes(graph)
    return _distinct_roots(
        node
        for node in graph.nodes
        if node not in backward
        and any(user in backward for user in data_users(node))
        and node.target is not torch.ops.aten.new_empty_strided.default
    )


def _distinct_roots(nodes: Iterable[object]) -> list[Node]:
    tensors = (node for node in nodes if isinstance(node, Node) and tensor_of(node) is not None)
    return list(dict.fromkeys(view_root(node) for node in tensors))
