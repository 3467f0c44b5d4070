"""Dynamo's graph as a chain of smaller ones."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .. import _torch
from .builder import Builder
from .draws import is_drawn_in_a_later_reduction
from .effects import effects_of
from .handoff import Handoff
from .modes import Modes, modes_before
from .nodes import outputs, tensor_of, torch_name, value_of
from .storage import storages_of


@dataclass(frozen=True)
class Boundary:
    """How a graph stands among the segments of a step. Inputs and outputs go by their indices."""

    # What passes between segments, and is out of the caller's reach.
    own_inputs: tuple[int, ...] = ()
    own_outputs: tuple[int, ...] = ()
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


def steps_of(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op.startswith("call")]


def is_size(node: Node) -> bool:
    """A later segment computes such a value again, from the graph's symbols."""
    leaves = _torch.pytree.tree_leaves(_as_tuple(value_of(node)))
    return all(isinstance(leaf, int | torch.SymInt) for leaf in leaves)


def is_float_input(node: Node) -> bool:
    """Dynamo passes a float that varies as a tensor, and reads it with `item`."""
    is_float = isinstance(value_of(node), torch.SymFloat) and torch_name(node) == "item"
    return is_float and node.all_input_nodes[0].op == "placeholder"


def told_sizes(steps: Sequence[Node]) -> dict[Any, Node]:
    """For each symbol that depends on data, the first step that has it as its value."""
    found: dict[Any, Node] = {}
    for node in steps:
        size = _torch.sizes.expression(value_of(node))
        if _torch.sizes.depends_on_data(value_of(node)) and size.is_Symbol:
            found.setdefault(size, node)
    return found


def split(graph_module: GraphModule, cuts: Sequence[int]) -> list[Segment]:
    """`cuts` are the positions, among the graph's steps, at which a new segment starts."""
    return _Splitter(graph_module.graph, cuts).segments


def uncut(graph: Graph) -> Segment:
    results = [(node, False, True) for node in outputs(graph)]
    return Segment(steps_of(graph), graph.find_nodes(op="placeholder"), results, graph)


class _Splitter:
    def __init__(self, graph: Graph, cuts: Sequence[int]) -> None:
        steps, inputs = steps_of(graph), graph.find_nodes(op="placeholder")
        edges = [0, *cuts, len(steps)]
        self.segments = [Segment(steps[start:stop]) for start, stop in itertools.pairwise(edges)]
        self._home = {node: i for i, segment in enumerate(self.segments) for node in segment.steps}
        self._symbols = [node for node in inputs if isinstance(value_of(node), torch.SymInt)]
        for node in told_sizes(steps[: edges[-2]]).values():
            self.segments[self._home[node]].told.append(node)
        self._returned = {node for node in outputs(graph) if isinstance(node, Node)}
        self._callers = storages_of([*inputs, *self._returned])
        self._convolves = [any(torch_name(n) == "conv2d" for n in s.steps) for s in self.segments]
        self._handoffs: dict[Node, Handoff] = {}
        modes, outside = list(modes_before(steps)), Modes(torch.is_grad_enabled())
        # The last segment leaves the modes as the graph did.
        at_cuts = [outside, *(modes[cut] for cut in cuts), outside]
        for index, (first, last) in enumerate(itertools.pairwise(at_cuts)):
            self._fill(index, first, last)

    def _fill(self, index: int, first: Modes, last: Modes) -> None:
        segment, copies = self.segments[index], dict[Node, Any]()
        graph, has_gradients = segment.graph, torch.is_grad_enabled()
        end = graph.output(())
        operands = dict.fromkeys(n for step in segment.steps for n in step.all_input_nodes)
        earlier = [node for node in operands if self._home.get(node) != index]
        floats = [node for node in earlier if is_float_input(node)]
        given = [n for n in (*earlier, *(n.all_input_nodes[0] for n in floats)) if _is_input(n)]
        segment.inputs = list(dict.fromkeys([*self._symbols, *given]))
        with graph.inserting_before(end):
            for node in segment.inputs:
                copies[node] = self._placeholder(graph, node)
            shows_strides = self._shows_strides(segment)
            for node in filter(self._handoffs.__contains__, segment.inputs):
                build, handoff = Builder(end, origin=copies[node]), self._handoffs[node]
                copies[node] = handoff.receive(build, copies[node], shows_strides=shows_strides)
            for node in earlier:
                if node not in copies and is_size(node):
                    copies[node] = _computed_again(node, Builder(end, origin=node))
            attributes = [node for node in earlier if node.op == "get_attr"]
            if first.has_gradients != has_gradients:
                graph.call_function(_torch.set_grad_enabled, (first.has_gradients,))
            for node in (*attributes, *floats, *first.autocasts, *segment.steps):
                copies[node] = graph.node_copy(node, copies.__getitem__)
            for node in reversed(last.autocasts):
                graph.call_function(_torch.exit_autocast, (copies[node],))
            if last.has_gradients != has_gradients:
                graph.call_function(_torch.set_grad_enabled, (has_gradients,))
        end.args = (tuple(self._results(index, copies)),)
        segment.boundary = self._boundary(segment)
        self._symbols += segment.told

    def _placeholder(self, graph: Graph, node: Node) -> Node:
        if node.op == "placeholder":
            return _torch.graphs.copy_input(node, graph)
        if node in self._symbols:
            return _torch.graphs.add_input(graph, node.name, value_of(node))
        value, shape = value_of(node), self._handoffs[node].shape
        example = _torch.dynamo.example_tensor(shape, value.dtype, value.device)
        made = _torch.graphs.add_input(
            graph, node.name, example.requires_grad_(value.requires_grad)
        )
        made.meta |= {k: node.meta[k] for k in ("stack_trace", "nn_module_stack") if k in node.meta}
        return made

    def _shows_strides(self, segment: Segment) -> bool:
        """Whether anything could tell that an input has another layout than Dynamo saw."""
        views = (effects.aliased != effects.written for effects in map(effects_of, segment.steps))
        return any(views) or not self._returned.isdisjoint(segment.steps)

    def _results(self, index: int, copies: dict[Node, Node]) -> list[Node]:
        segment, results = self.segments[index], []
        for node in segment.steps:
            readers = self._readers(node) - {index} if tensor_of(node) is not None else set()
            is_returned = node in self._returned
            if readers:
                is_image = all(self._convolves[i] for i in (index, *readers))
                self._handoffs[node] = handoff = Handoff(value_of(node), is_image)
                build = Builder(segment.graph.output_node(), origin=node)
                results.append(handoff.send(build, copies[node]))
                segment.outputs.append((node, True, is_returned and handoff.is_as_traced))
                is_returned &= not handoff.is_as_traced
            if is_returned or node in segment.told:
                results.append(copies[node])
                segment.outputs.append((node, node in segment.told, is_returned))
        # Nothing reads these sums. They draw the dropout before them into a reduction.
        for node, is_read_later, _ in list(segment.outputs):
            is_tensor = is_read_later and node in self._handoffs
            if is_tensor and is_drawn_in_a_later_reduction(node, {*segment.steps}):
                build = Builder(segment.graph.output_node(), origin=node)
                results.append(build.call("sum", build.call("detach", copies[node]), -1))
                segment.outputs.append((results[-1], False, False))
        return results

    def _readers(self, node: Node) -> set[int]:
        return {self._home[user] for user in node.users if user in self._home}

    def _boundary(self, segment: Segment) -> Boundary:
        def is_own(node: Node) -> bool:
            return node in self._handoffs and self._callers.isdisjoint(storages_of([node]))

        def is_shared(node: Node) -> bool:
            return len(self._readers(node) - {self._home.get(node)}) > 1

        return Boundary(
            own_inputs=tuple(i for i, node in enumerate(segment.inputs) if is_own(node)),
            own_outputs=tuple(i for i, (node, *_) in enumerate(segment.outputs) if is_own(node)),
            shared_inputs=tuple(i for i, node in enumerate(segment.inputs) if is_shared(node)),
        )


def _is_input(node: Node) -> bool:
    return node.op == "placeholder" or (node.op != "get_attr" and tensor_of(node) is not None)


def _computed_again(node: Node, build: Builder) -> Any:
    value = value_of(node)
    lengths = build.from_inputs(_as_tuple(value))
    assert lengths is not None
    return tuple(lengths) if isinstance(value, tuple | list) else lengths[0]


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)
