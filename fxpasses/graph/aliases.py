"""Whether a view could be a copy without anyone noticing."""

from collections.abc import Iterable

from torch.fx import GraphModule, Node

from .effects import effects_of
from .nodes import data_users


class Aliases:
    """Which nodes of one graph may share memory, and which nodes write to it."""

    def __init__(self, graph_module: GraphModule) -> None:
        nodes = list(graph_module.graph.nodes)
        self._position = {node: i for i, node in enumerate(nodes)}
        self._inputs = [node for node in nodes if node.op in ("placeholder", "get_attr")]
        self._links: dict[Node, list[Node]] = {node: [] for node in nodes}
        self._writers: dict[Node, list[Node]] = {node: [] for node in nodes}
        for node in nodes:
            effects = effects_of(node)
            for source in effects.aliased:
                self._links[source].append(node)
                self._links[node].append(source)
            for target in effects.written:
                self._writers[target].append(node)

    def copy_hazard(self, view: Node, base: Node) -> str | None:
        """Why copying `base` at `view` could lose a write, or None if it cannot."""
        copied = self._family([view], cut={view, base})
        if base in copied or self._writes(copied):
            return "the view is written to"
        originals = self._family([base], cut={view, base})
        is_input = not originals.isdisjoint(self._inputs)
        if is_input:
            # The caller may pass aliases of one tensor as several inputs.
            originals = self._family([base, *self._inputs], cut={view, base}) - copied
        readers = [user for node in copied for user in data_users(node)]
        start = self._position[view]
        end = max((self._position[reader] for reader in readers), default=start)
        if any(start < self._position[writer] <= end for writer in self._writes(originals)):
            return "its base is written to while the view is in use"
        if _is_returned(copied) and (is_input or _is_returned(originals)):
            return "the view is returned, and the caller can reach its base"
        return None

    def _family(self, seeds: list[Node], cut: set[Node]) -> set[Node]:
        """Everything that may alias a seed, were the two nodes of `cut` not linked."""
        family, pending = set(seeds), list(seeds)
        while pending:
            node = pending.pop()
            for other in self._links[node]:
                if other not in family and {node, other} != cut:
                    family.add(other)
                    pending.append(other)
        return family

    def _writes(self, family: Iterable[Node]) -> list[Node]:
        return [writer for node in family for writer in self._writers[node]]


def _is_returned(family: Iterable[Node]) -> bool:
    return any(user.op == "output" for node in family for user in node.users)
