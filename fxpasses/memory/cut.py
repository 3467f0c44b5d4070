"""The set of values that is cheapest to save, as a minimum cut."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple


class Costs(NamedTuple):
    """What each way of giving backward a value costs. None rules that way out."""

    save: int | None
    compute: int | None
    operands: Sequence[Hashable] = ()  # What backward needs in turn if it computes the value.
    tied: Sequence[Hashable] = ()  # What it must then compute too, if it reads that at all.


class Cut(NamedTuple):
    saved: list[Any]
    computed: list[Any]


def cheapest_cut(needed: Iterable[Hashable], costs_of: Callable[[Any], Costs]) -> Cut | None:
    """Save or compute each needed value, and each operand of a computed one. None if no way is."""
    import networkx  # Slow to import, and only needed when compiling.

    needed = dict.fromkeys(needed)
    costs: dict[Hashable, Costs] = {}
    pending = list(needed)
    while pending:
        value = pending.pop()
        if value not in costs:
            costs[value] = costs_of(value)
            pending += costs[value].operands if costs[value].compute is not None else ()
    # Whole numbers as vertices keep the result the same in every process.
    values = list(costs)
    entry = {value: 2 * i for i, value in enumerate(values)}
    inner: networkx.DiGraph[int] = networkx.DiGraph()
    for value, (save, compute, operands, tied) in costs.items():
        inner.add_edge(entry[value], entry[value] + 1, **_capacity(save))
        for operand in operands if compute is not None else ():
            inner.add_edge(entry[operand] + 1, entry[value])
        for other in filter(entry.__contains__, tied):
            inner.add_edge(entry[other], entry[value])
    in_backward: set[int] = set()
    # Solving each connected part alone keeps the time about linear in the graph's depth.
    for part in networkx.weakly_connected_components(inner):
        network: networkx.DiGraph[int] = networkx.DiGraph()
        network.add_edges_from(inner.edges(sorted(part), data=True))
        for vertex in sorted(part):
            value = values[vertex // 2]
            if vertex % 2 == 0:
                network.add_edge(-1, vertex, **_capacity(costs[value].compute))
            elif value in needed:
                network.add_edge(vertex, -2)
        try:
            _, (_, sink_side) = networkx.minimum_cut(
                network, -1, -2, flow_func=networkx.algorithms.flow.boykov_kolmogorov
            )
        except networkx.NetworkXUnbounded:
            return None
        in_backward |= sink_side
    computed = [value for value in values if entry[value] in in_backward]
    saved = [v for v in values if entry[v] not in in_backward and entry[v] + 1 in in_backward]
    return Cut(saved, computed)


def _capacity(cost: int | None) -> dict[str, int]:
    return {} if cost is None else {"capacity": cost}
