"""Telling PyTorch's partitioner a plan."""

from collections.abc import Sequence

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ..graph.builder import Builder, erase_unused, reroute
from ..graph.joint import is_to_be_recomputed
from ..graph.meta import PRIVATE_COPY, WHY_SAVED
from ..graph.nodes import ancestors, aten, calls_of, is_collective
from ..graph.values import tensor_of, value_of
from ..planning.partition import Partition


def tag_for_partitioner(partition: Partition) -> None:
    """Leave the partitioner no choice but the plan's. The user's own tags stand."""
    for node in partition.joint.forward:
        # A wait counts as a side effect, so each half that has its operands would run it.
        if is_collective(node) and not is_to_be_recomputed(node):
            node.meta["partitioner_tag"] = "must_be_in_forward"
    for node in partition.recomputed:
        tag_recomputed(node)
    for node in partition.saved:
        if node.op == "call_function" and tensor_of(node) is not None:
            _save(node, is_needed_by_forward=node in partition.joint.forward)
    for node, readers in partition.copied.items():
        save_private_copy(node, readers)
    for node, first in partition.waits.items():
        _make_wait(node, first)


def tag_recomputed(node: Node) -> None:
    node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)


def private_copy(node: Node, reader: Node) -> Node:
    after = node.next
    while after.op == "placeholder":
        after = after.next
    copy = Builder(after, origin=reader).call(aten.clone.default, node)
    copy.meta[WHY_SAVED] = "a private copy, since the caller may write to the original"
    copy.meta[PRIVATE_COPY] = True
    return copy


def save_private_copy(node: Node, readers: Sequence[Node]) -> None:
    copy = private_copy(node, readers[0])
    reroute(readers, node, copy)
    _save(copy, is_needed_by_forward=False)


def _make_wait(node: Node, first: Node) -> None:
    for earlier in sorted(step for step in ancestors([first]) if node < step):
        node.prepend(earlier)
    readers, build, element = list(node.users), Builder(node.next, origin=node), first
    for _ in value_of(first).shape:
        element = build.call(aten.select.int, element, 0, 0)
    # A choice between equal values costs nothing, but Inductor cannot fuse across it. Its own
    # `control_deps` would turn its caches off.
    same = build.call(aten.where.self, build.call(aten.ne.Scalar, element, 0), node, node)
    reroute(readers, node, same)


def remove_waits(graph: Graph) -> None:
    for node in calls_of(graph, aten.where.self):
        if node.args[1] is node.args[2] and value_of(node.args[0]).ndim == 0:
            node.replace_all_uses_with(node.all_input_nodes[1])
            erase_unused(node)


def _save(node: Node, is_needed_by_forward: bool) -> None:
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    if not is_needed_by_forward:
        # The partitioner heeds a tag only on what forward needs.
        require(node, "must_be_in_forward", after=node)


def require(node: Node, half: str, after: Node) -> None:
    """The partitioner keeps every assertion, and gives its half what it needs."""
    with node.graph.inserting_after(after):
        check = node.graph.call_function(aten._assert_tensor_metadata.default, (node,))
    check.meta.update(partitioner_tag=half, val=None)
