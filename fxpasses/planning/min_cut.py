"""The set of values that is cheapest to save, as a minimum cut. Every plan comes from one."""

from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Cut(NamedTuple):
    saved: list[Any]
    computed: list[Any]


@dataclass
class Prices:
    """The terms of a cut through a graph. A lower price of a byte buys more speed with memory."""

    per_byte: int  # In the units of `time_of`.
    bytes_of: Callable[[Any], int | None]  # None if it cannot be saved.
    time_of: Callable[[Any], int | None]  # None if it cannot be recomputed.
    operands_of: Callable[[Any], Sequence[Hashable]]
    ties: Mapping[Any, Sequence[Any]]  # What has to be recomputed too, if it is read at all.
    free: Container[Any] = ()  # These are alive anyway.
    preferred: Container[Any] = ()  # These may well be, so they win a tie.

    def of(self, value: Any) -> tuple[int | None, int | None]:
        """Of saving it, and of recomputing it."""
        if value in self.free:
            return 0, None
        size, tenths = self.bytes_of(value), 9 if value in self.preferred else 10
        save = None if size is None else (self.per_byte * size + 1) * tenths // 10
        return save, self.time_of(value)


def cheapest_cut(needed: Iterable[Hashable], prices: Prices) -> Cut | None:
    """Save or compute each needed value, and each operand of a computed one. None if no way is."""
    import networkx  # Slow to import, and only needed when compiling.

    needed = dict.fromkeys(needed)
    costs: dict[Hashable, tuple[int | None, int | None, Sequence[Hashable]]] = {}
    pending = list(needed)
    while pending:
        if (value := pending.pop()) not in costs:
            save, compute = prices.of(value)
            costs[value] = save, compute, () if compute is None else prices.operands_of(value)
            pending += costs[value][2]
    # Whole numbers as vertices keep the result the same in every process.
    values = list(costs)
    entry = {value: 2 * i for i, value in enumerate(values)}
    inner: networkx.DiGraph[int] = networkx.DiGraph()
    for value, (save, _, operands) in costs.items():
        inner.add_edge(entry[value], entry[value] + 1, **_capacity(save))
        inner.add_edges_from((entry[operand] + 1, entry[value]) for operand in operands)
        tied = filter(entry.__contains__, prices.ties.get(value, ()))
        inner.add_edges_from((entry[other], entry[value]) for other in tied)
    in_backward, solve = set[int](), networkx.algorithms.flow.boykov_kolmogorov
    # Solving each connected part alone keeps the time about linear in the graph's depth.
    for part in networkx.weakly_connected_components(inner):
        network: networkx.DiGraph[int] = networkx.DiGraph()
        network.add_edges_from(inner.edges(sorted(part), data=True))
        for vertex in sorted(part):
            value = values[vertex // 2]
            if vertex % 2 == 0:
                network.add_edge(-1, vertex, **_capacity(costs[value][1]))
            elif value in needed:
                network.add_edge(vertex, -2)
        try:
            in_backward |= networkx.minimum_cut(network, -1, -2, flow_func=solve)[1][1]
        except networkx.NetworkXUnbounded:
            return None
    computed = [value for value in values if entry[value] in in_backward]
    saved = [v for v in values if entry[v] not in in_backward and entry[v] + 1 in in_backward]
    return Cut(saved, computed)


def _capacity(cost: int | None) -> dict[str, int]:
    return {} if cost is None else {"capacity": cost}
