"""Dynamo's graph as a chain of smaller ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from .. import _torch
from .nodes import as_tuple, inputs_of, outputs, torch_name
from .values import tensor_of, value_of


@dataclass(frozen=True)
class Boundary:
    """How a graph stands among the segments of a step. Inputs and outputs go by their indices."""

    # What passes between segments, and is out of the caller's reach.
    own_inputs: tuple[int, ...] = ()
    own_outputs: tuple[int, ...] = ()
    trained_outputs: tuple[int, ...] = ()  # Those among them that take a gradient.
    shared_inputs: tuple[int, ...] = ()  # Other segments read these too.
    # How many more times what it saves counts towards the step's peak.
    held_again: int = 0
    seeds: int | None = None  # The input that holds the seeds of its random numbers.


@dataclass
class Segment:
    steps: Sequence[Node]  # These, its inputs and its outputs are nodes of the whole graph.
    inputs: list[Node] = field(default_factory=list)
    # Each with whether it is for a later segment, and whether it is for the caller.
    outputs: list[tuple[Node, bool, bool]] = field(default_factory=list)
    graph: Graph = field(default_factory=Graph)
    boundary: Boundary = Boundary()
    told: list[Node] = field(default_factory=list)  # Sizes that depend on data, for later segments.
    floats: Sequence[str] = ()  # The names of the symbolic floats that it reads.


def steps_of(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op.startswith("call")]


def is_size(node: Node) -> bool:
    """A later segment computes such a value again, from the graph's symbols."""
    leaves = _torch.pytree.tree_leaves(as_tuple(value_of(node)))
    return all(isinstance(leaf, int | torch.SymInt) for leaf in leaves)


def is_float_input(node: Node) -> bool:
    """Dynamo passes a float that varies as a tensor, and reads it with `item`."""
    is_float = isinstance(value_of(node), torch.SymFloat) and torch_name(node) == "item"
    return is_float and node.all_input_nodes[0].op == "placeholder"


def can_cross(value: Any) -> bool:
    if type(value) is not _torch.FakeTensor or tensor_of(value) is None:
        return False
    return not (value.is_conj() or value.is_neg() or value.is_inference())


def told_sizes(steps: Sequence[Node]) -> dict[Any, Node]:
    """For each symbol that depends on data, the first step that has it as its value."""
    found: dict[Any, Node] = {}
    for node in steps:
        size = _torch.sizes.expression(value_of(node))
        if _torch.sizes.depends_on_data(value_of(node)) and getattr(size, "is_Symbol", False):
            found.setdefault(size, node)
    return found


def uncut(graph: Graph) -> Segment:
    results = [(node, False, True) for node in outputs(graph)]
    return Segment(steps_of(graph), inputs_of(graph), results, graph)
