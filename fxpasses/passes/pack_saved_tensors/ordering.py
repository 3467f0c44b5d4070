"""Placing the packing in forward so that it does not raise the peak."""

from torch.fx import Graph, Node

from ...graph.halves import forward_nodes
from ...graph.nodes import is_collective, is_random, torch_name


def hoist_work_for_backward(graph: Graph, num_outputs: int | None) -> None:
    """The partitioner leaves masks to the end, which keeps what they are made from alive."""
    for_forward = forward_nodes(graph, num_outputs)
    # For each node of forward proper, its position and the last node hoisted behind it.
    rank: dict[Node, int] = {}
    tails: list[Node] = []
    for node in list(graph.nodes):
        if node.op == "placeholder":
            rank[node], tails = 0, [node]
        elif node in for_forward or node.op == "output":
            rank[node] = len(tails)
            tails.append(node)
        else:
            rank[node] = max((rank[operand] for operand in node.all_input_nodes), default=0)
            tails[rank[node]].append(node)
            tails[rank[node]] = node


def move_before_last_matmul(packed: Node, mask: Node) -> None:
    """Inductor allocates for all the loops between two matmuls at once, so get out from there."""
    matmul = mask
    while matmul.op != "placeholder" and torch_name(matmul) not in ("mm", "addmm", "bmm"):
        matmul = matmul.prev
    later, node = [], matmul
    while node is not packed:
        node = node.next
        later.append(node)
    needed = {packed}
    for node in reversed(later):
        needed.update(node.all_input_nodes if node in needed else ())
    passed = [node for node in later if node not in needed]
    may_move = not (any(map(is_random, passed)) or any(map(is_collective, needed)))
    if matmul.op != "placeholder" and matmul not in needed and may_move:
        for node in filter(needed.__contains__, later):
            matmul.prepend(node)
