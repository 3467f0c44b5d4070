"""The set of tensors that is cheapest to save, as a minimum cut."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch.fx import Node


class Costs(NamedTuple):
    """What each way of giving backward a node costs. None rules that way out."""

    save: int | None
    compute: int | None


class Cut(NamedTuple):
    saved: list[Node]
    computed: list[Node]


def cheapest_cut(needed: Iterable[Node], costs_of: Callable[[Node], Costs]) -> Cut | None:
    """Save or compute each needed node, and each operand of a computed one. None if no way is."""
    import networkx  # Slow to import, and only needed when compiling.

    needed = dict.fromkeys(needed)
    costs: dict[Node, Costs] = {}
    pending = list(needed)
    while pending:
        node = pending.pop()
        if node not in costs:
            costs[node] = costs_of(node)
            pending += node.all_input_nodes if costs[node].compute is not None else ()
    # Whole numbers as vertices keep the result the same in every process.
    nodes = list(costs)
    entry = {node: 2 * i for i, node in enumerate(nodes)}
    inner: networkx.DiGraph[int] = networkx.DiGraph()
    for node, (save, compute) in costs.items():
        inner.add_edge(entry[node], entry[node] + 1, **_capacity(save))
        for operand in node.all_input_nodes if compute is not None else ():
            inner.add_edge(entry[operand] + 1, entry[node])
    in_backward: set[int] = set()
    # Solving each connected part alone keeps the time about linear in the graph's depth.
    for part in networkx.weakly_connected_components(inner):
        network: networkx.DiGraph[int] = networkx.DiGraph()
        network.add_edges_from(inner.edges(sorted(part), data=True))
        for vertex in sorted(part):
            node = nodes[vertex // 2]
            if vertex % 2 == 0:
                network.add_edge(-1, vertex, **_capacity(costs[node].compute))
            elif node in needed:
                network.add_edge(vertex, -2)
        try:
            _, (_, sink_side) = networkx.minimum_cut(
                network, -1, -2, flow_func=networkx.algorithms.flow.boykov_kolmogorov
            )
        except networkx.NetworkXUnbounded:
            return None
        in_backward |= sink_side
    computed = [node for node in nodes if entry[node] in in_backward]
    saved = [n for n in nodes if entry[n] not in in_backward and entry[n] + 1 in in_backward]
    return Cut(saved, computed)


def _capacity(cost: int | None) -> dict[str, int]:
    return {} if cost is None else {"capacity": cost}
