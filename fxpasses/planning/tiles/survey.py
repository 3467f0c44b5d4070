"""What every stretch of a graph needs to know of it, worked out once."""

import functools
from collections.abc import Callable, Iterator

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ...graph.joint import gradient_nodes
from ...graph.nodes import data_operands, data_users, outputs, reachable, reads_only_metadata
from ...graph.storage import is_view, view_root
from ...graph.values import elements_of, tensors_in
from ...ops import registry
from ...ops.rounding import is_sensitive, pointwise_ancestors, statistics


class Survey:
    def __init__(self, graph: Graph, *, is_joint: bool, fuses: bool) -> None:
        self.graph, self.is_joint, self.fuses = graph, is_joint, fuses
        self.nodes: list[Node] = list(graph.nodes)
        self.operands = {node: data_operands(node) for node in self.nodes}
        self.users = {node: data_users(node) for node in self.nodes}
        self.late = gradient_nodes(graph) if is_joint else {}
        self.returned = {view_root(node) for node in outputs(graph) if isinstance(node, Node)}
        self.elements = {node: elements_in_tiles(node) for node in self.nodes}
        policies = CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE
        for node in (n for n in self.nodes if is_joint and n.meta.get("recompute") in policies):
            self.elements[node] = 0  # The user's checkpoint policy stands.
        unread = (node for node in self.nodes if not (node.users or reads_only_metadata(node)))
        self.effects = {node for node in unread if node.is_impure()}

    @functools.cached_property
    def thresholds(self) -> set[Node]:
        """The maxima and the like that a choice compares with the scores that they come from."""
        choices = filter(is_sensitive, self.nodes)
        chosen = {n for choice in choices for n in (choice, *pointwise_ancestors(choice))}
        return {n for _, derived in statistics(self.graph, chosen.__contains__) for n in derived}

    @functools.cached_property
    def statistics(self) -> set[Node]:
        """Those, and the maxima of softmaxes. Each must be rounded as its scores are."""
        return self.thresholds | {n for _, derived in statistics(self.graph) for n in derived}

    def around(self, seed: Node, least: float) -> list[Node]:
        return large_around(seed, least, self.elements.__getitem__)


def large_around(seed: Node, least: float, elements: Callable[[Node], int]) -> list[Node]:
    """The tensors with more than `least` elements that are joined to the seed by their like."""

    def neighbours(node: Node) -> Iterator[Node]:
        return (n for n in (*data_operands(node), *data_users(node)) if elements(n) > least)

    return reachable([seed], neighbours)


def elements_in_tiles(node: Node) -> int:
    """Of a tensor that the graph computes, and may compute again. Otherwise 0."""
    return elements_of(node) if _may_run_in_tiles(node) else 0


def _may_run_in_tiles(node: Node) -> bool:
    """A random choice is made once."""
    if node.op != "call_function" or not tensors_in([node]):
        return False
    is_expanded = is_view(node) and elements_of(node) > elements_of(view_root(node))
    is_given = view_root(node).op != "call_function" and not is_expanded
    is_drawn = is_sensitive(node) and any(n in registry.RANDOM for n in pointwise_ancestors(node))
    return not (is_given or is_drawn)
