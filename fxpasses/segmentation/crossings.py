"""What crosses each place in Dynamo's graph, and what forbids a cut there."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from .. import _torch, config
from ..graph.nodes import ancestors, as_tuple, data_users, inputs_of, outputs
from ..graph.segments import can_cross, is_float_input, is_size, told_sizes
from ..graph.storage import storages_of
from ..graph.values import bytes_of, is_symbolic, requires_grad, sizes_among, tensors_in, value_of
from ..liveness.coarse_peak import is_saved_anyway
from ..liveness.lifetimes import totals_of
from ..ops.effects import effects_of
from ..ops.heads import find_heads, widens
from .split import changes_modes


class Obstacle(NamedTuple):
    """No cut may fall between these two steps."""

    first: int
    last: int
    node: Node
    reason: str


class Crossings:
    """Each list has an entry for the place before each step, and one for the end."""

    def __init__(self, graph: Graph, steps: Sequence[Node]) -> None:
        self._graph, self._steps = graph, steps
        self._position = {node: i for i, node in enumerate(steps)}
        uses = {n: [self._position[u] for u in n.users if u in self._position] for n in steps}
        self._last_use = {node: max(found) for node, found in uses.items() if found}
        self.bytes = self._totals(bytes_of)
        # What a cut adds to the bytes that are saved for backward.
        self.added = self._totals(
            lambda node: bytes_of(node) if requires_grad(node) and not is_saved_anyway(node) else 0
        )
        self.obstacles: list[Obstacle | None] = [None] * (len(steps) + 1)
        kinds = self._of_logits, self._of_values, self._of_memory, self._of_settings
        for found in (found for kind in (*kinds, self._of_derivatives) for found in kind()):
            self.obstacles[found.first + 1 : found.last + 1] = [found] * (found.last - found.first)

    def within(self, start: int, stop: int) -> list[int]:
        """`bytes`, less those that cross one of these two already, as a skip connection may."""

        def size_of(node: Node) -> int:
            return bytes_of(node) * (start <= self._position[node] and self._last_use[node] < stop)

        return self._totals(size_of)

    def _totals(self, size_of: Callable[[Node], int]) -> list[int]:
        lives = ((n, range(self._position[n] + 1, last + 1)) for n, last in self._last_use.items())
        return totals_of(((size_of(node), turns) for node, turns in lives), len(self._steps) + 1)

    def _of_logits(self) -> Iterator[Obstacle]:
        for node, wide, _ in find_heads(self._position):
            if widens(node, config.BEYOND_AN_MLP):
                first = self._position[node]
                last = max(self._last_use.get(each, first) for each in wide)
                reason = "logits would cross it, and could not be made a tile at a time"
                yield Obstacle(first, last, node, reason)

    def _of_values(self) -> Iterator[Obstacle]:
        inputs = inputs_of(self._graph)
        symbols = sizes_among(inputs)
        symbols += told_sizes(self._steps).values()
        differentiated = self._differentiated()
        for node, last in self._last_use.items():
            value, reason = value_of(node), None
            if changes_modes(node) or is_float_input(node):
                continue
            if is_size(node):
                sizes = as_tuple(value)
            elif can_cross(value):
                sizes = value.shape
            else:
                sizes, reason = (), f"a {type(value).__name__} would cross it"
            if None in (_torch.sizes.symbolic_size(size, symbols, lambda *_: 0) for size in sizes):
                reason = "a size that the inputs do not tell would cross it"
            elif requires_grad(node) and node not in differentiated:
                reason = "a value that no gradient reaches would cross it, and get one of zeros"
            if reason:
                yield Obstacle(self._position[node], last, node, reason)

    def _differentiated(self) -> set[Node]:
        found = {self._graph.output_node()}
        for node in reversed(self._steps):
            is_used = not found.isdisjoint(data_users(node))
            # After a write, later steps may go on reading the tensor that was written to.
            is_written = any(map(requires_grad, effects_of(node).written))
            if is_written or (is_used and requires_grad(node)):
                found.add(node)
        return found

    def _of_memory(self) -> Iterator[Obstacle]:
        members: dict[Any, list[Node]] = defaultdict(list)
        for node in self._graph.nodes:
            for storage in storages_of([node]):
                members[storage].append(node)
        writers: dict[Any, list[Node]] = defaultdict(list)
        for node in self._steps:
            for storage in storages_of(effects_of(node).written):
                # A call that is not known may write, but most do not. The examples have counted.
                versions = map(_torch.state.version_of, tensors_in(members[storage]))
                if any(versions) or not tensors_in([node]):
                    writers[storage].append(node)
        returned = {node for node in outputs(self._graph) if isinstance(node, Node)}
        for storage, nodes in members.items():
            touching = {n for node in nodes for n in (node, *node.users) if n in self._position}
            places = sorted(map(self._position.__getitem__, touching))
            leaving = [node for node in nodes if node in returned and node in self._position]
            if leaving:
                reason = "a view that is returned would be cut off from its base"
                yield Obstacle(places[0], self._position[leaving[-1]], leaving[-1], reason)
            if writers[storage] and not self._only_counts(nodes, touching, writers[storage]):
                writer = writers[storage][-1]
                is_callers = nodes[0].op == "placeholder"
                last = places[-1] if is_callers else self._position[writer]
                reason = "a tensor that is written to would cross it"
                yield Obstacle(places[0], last, writer, reason)

    def _only_counts(self, nodes: list[Node], touching: set[Node], writers: list[Node]) -> bool:
        """Whether this is a buffer that nothing reads, so that no segment can have saved it."""
        is_buffer = nodes[0].op == "placeholder" and not any(map(requires_grad, nodes))
        return is_buffer and touching == set(writers)

    def _of_derivatives(self) -> Iterator[Obstacle]:
        for node in filter(_torch.dynamo.differentiates, self._steps):
            steps = filter(self._position.__contains__, ancestors([node]))
            first = min(self._position[n] for n in steps if requires_grad(n) or n is node)
            reason = "a derivative that the graph takes would have to pass through it"
            yield Obstacle(first, self._position[node], node, reason)

    def _of_settings(self) -> Iterator[Obstacle]:
        """A context that a module's `forward` enters is left by the time it returns."""
        by_call: dict[Any, list[Node]] = defaultdict(list)
        for node in self._steps:
            if _may_change_settings(node):
                by_call[tuple(node.meta.get("nn_module_stack") or ())].append(node)
        for first, *others in by_call.values():
            last = self._position[others[-1]] if others else len(self._steps)
            reason = "a setting that the graph changes would have to last across it"
            yield Obstacle(self._position[first], last, first, reason)


def _may_change_settings(node: Node) -> bool:
    if changes_modes(node) or _torch.dynamo.is_bookkeeping(node):
        return False
    return not (is_symbolic(node) or is_size(node) or tensors_in([node, *node.all_input_nodes]))
