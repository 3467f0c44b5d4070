"""Splitting Dynamo's graph into segments, and the form in which a tensor passes between two."""

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from .. import _torch
from ..graph.builder import Builder
from ..graph.nodes import as_tuple, inputs_of, outputs, reachable, torch_name
from ..graph.segments import Boundary, Segment, is_float_input, is_size, steps_of, told_sizes
from ..graph.storage import storages_of
from ..graph.strides import CHANNELS_LAST, inverse_order, is_dense_in, memory_order
from ..graph.values import example_sizes, has_shape, requires_grad, sizes_among, tensor_of, value_of
from ..ops.effects import effects_of
from ..ops.registry import NORMS, PRODUCTS


class Modes(NamedTuple):
    has_gradients: bool
    autocasts: tuple[Node, ...] = ()  # The calls that entered them, outermost first.


@dataclass
class BoundaryLayout:
    """It travels contiguous, since a decomposition may stray from the strides that Dynamo saw."""

    example: torch.Tensor
    is_image: bool  # Inductor has it channels-last on both sides, whatever Dynamo saw.

    def __post_init__(self) -> None:
        sizes, strides = example_sizes(self.example.shape), example_sizes(self.example.stride())
        dims = range(self.example.ndim)
        self._expanded = [dim for dim in dims if strides[dim] == 0 and sizes[dim] > 1]
        is_contiguous = is_dense_in(self.example, dims)
        self._is_relaid = self.is_image and is_contiguous and len(dims) == len(CHANNELS_LAST)
        order = dims if is_contiguous else memory_order(self.example)
        self._order = list(CHANNELS_LAST if self._is_relaid else order)
        self._is_permuted = self._order != list(dims)
        self.is_as_traced = not self._is_permuted and is_contiguous
        self.shape = [1 if dim in self._expanded else self.example.size(dim) for dim in self._order]

    def send(self, build: Builder, node: Node) -> Node:
        for dim in self._expanded:
            node = build.call("narrow", node, dim, 0, 1)
        if self._is_permuted:
            node = build.call("permute", node, self._order)
        return build.call("contiguous", node)

    def receive(self, build: Builder, node: Node, *, shows_strides: bool) -> Node:
        if self._is_permuted:
            node = build.call("permute", node, inverse_order(self._order))
        if self._expanded:
            node = build.call("expand", node, build.from_inputs(self.example.shape))
        return build.call("contiguous", node) if self._is_relaid and shows_strides else node


def changes_modes(node: Node) -> bool:
    return node.target in (_torch.set_grad_enabled, _torch.enter_autocast, _torch.exit_autocast)


def split(graph_module: GraphModule, cuts: Sequence[int]) -> list[Segment]:
    """`cuts` are the positions, among the graph's steps, at which a new segment starts."""
    return _Splitter(graph_module.graph, cuts).segments


class _Splitter:
    def __init__(self, graph: Graph, cuts: Sequence[int]) -> None:
        steps, inputs = steps_of(graph), inputs_of(graph)
        edges = [0, *cuts, len(steps)]
        self.segments = [Segment(steps[start:stop]) for start, stop in itertools.pairwise(edges)]
        self._home = {node: i for i, segment in enumerate(self.segments) for node in segment.steps}
        self._symbols = sizes_among(inputs)
        for node in told_sizes(steps[: edges[-2]]).values():
            self.segments[self._home[node]].told.append(node)
        self._returned = {node for node in outputs(graph) if isinstance(node, Node)}
        self._callers = storages_of([*inputs, *self._returned])
        self._convolves = [any(torch_name(n) == "conv2d" for n in s.steps) for s in self.segments]
        self._layouts: dict[Node, BoundaryLayout] = {}
        modes, outside = list(_modes_before(steps)), Modes(torch.is_grad_enabled())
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
            for node in filter(self._layouts.__contains__, segment.inputs):
                build, layout = Builder(end, origin=copies[node]), self._layouts[node]
                copies[node] = layout.receive(build, copies[node], shows_strides=shows_strides)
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
        segment.floats = [str(value_of(node)) for node in graph.nodes if is_float_input(node)]
        self._symbols += segment.told

    def _placeholder(self, graph: Graph, node: Node) -> Node:
        if node.op == "placeholder":
            return _torch.graphs.copy_input(node, graph)
        if node in self._symbols:
            return _torch.graphs.add_input(graph, node.name, value_of(node))
        value, shape = value_of(node), self._layouts[node].shape
        example = _torch.dynamo.example_tensor(shape, value.dtype, value.device)
        example.requires_grad_(value.requires_grad)
        made = _torch.graphs.add_input(graph, node.name, example)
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
                self._layouts[node] = layout = BoundaryLayout(value_of(node), is_image)
                build = Builder(segment.graph.output_node(), origin=node)
                results.append(layout.send(build, copies[node]))
                segment.outputs.append((node, True, is_returned and layout.is_as_traced))
                is_returned &= not layout.is_as_traced
            if is_returned or node in segment.told:
                results.append(copies[node])
                segment.outputs.append((node, node in segment.told, is_returned))
        # Nothing reads these sums. They draw the dropout before them into a reduction.
        for node, is_read_later, _ in list(segment.outputs):
            is_tensor = is_read_later and node in self._layouts
            if is_tensor and _is_drawn_in_a_later_reduction(node, {*segment.steps}):
                build = Builder(segment.graph.output_node(), origin=node)
                results.append(build.call("sum", build.call("detach", copies[node]), -1))
                segment.outputs.append((results[-1], False, False))
        return results

    def _readers(self, node: Node) -> set[int]:
        return {self._home[user] for user in node.users if user in self._home}

    def _boundary(self, segment: Segment) -> Boundary:
        def is_own(node: Node) -> bool:
            return node in self._layouts and self._callers.isdisjoint(storages_of([node]))

        def is_shared(node: Node) -> bool:
            return len(self._readers(node) - {self._home.get(node)}) > 1

        own = {i: node for i, (node, *_) in enumerate(segment.outputs) if is_own(node)}
        return Boundary(
            own_inputs=tuple(i for i, node in enumerate(segment.inputs) if is_own(node)),
            own_outputs=tuple(own),
            trained_outputs=tuple(i for i, node in own.items() if requires_grad(node)),
            shared_inputs=tuple(i for i, node in enumerate(segment.inputs) if is_shared(node)),
        )


def _is_input(node: Node) -> bool:
    return node.op == "placeholder" or (node.op != "get_attr" and tensor_of(node) is not None)


def _computed_again(node: Node, build: Builder) -> Any:
    value = value_of(node)
    lengths = build.from_inputs(as_tuple(value))
    assert lengths is not None
    return tuple(lengths) if isinstance(value, tuple | list) else lengths[0]


def _modes_before(steps: Iterable[Node]) -> Iterator[Modes]:
    """For each step, given that the graph starts in the present grad mode."""
    modes = Modes(torch.is_grad_enabled())
    for node in steps:
        yield modes
        if node.target is _torch.set_grad_enabled:
            modes = modes._replace(has_gradients=bool(node.args[0]))
        elif node.target is _torch.enter_autocast:
            modes = modes._replace(autocasts=(*modes.autocasts, node))
        elif node.target is _torch.exit_autocast:
            modes = modes._replace(autocasts=modes.autocasts[:-1])


def _is_drawn_in_a_later_reduction(node: Node, segment: Container[Node]) -> bool:
    """For a tensor that leaves `segment`.

    From torch 2.13 a seed gives other numbers in a flat Triton kernel than in a reduction. Inductor
    fuses a residual's dropout into the norm that follows, and a cut often falls between the two.
    """
    if value_of(node).is_cpu or not value_of(node).ndim:
        return False
    before = _in_one_kernel(node, lambda each: [n for n in each.all_input_nodes if n in segment])
    after = _in_one_kernel(node, lambda each: each.users)
    readers = (user for each in after for user in each.users if user not in segment)
    return any(map(_drops, before)) and any(map(_reduces_rows, readers))


def _in_one_kernel(start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> list[Node]:
    def is_elementwise(node: Node) -> bool:
        return has_shape(node, value_of(start).shape) and not (node in PRODUCTS or node in NORMS)

    starts = [start] if is_elementwise(start) else []
    return reachable(starts, lambda node: filter(is_elementwise, neighbours(node)))


def _drops(node: Node) -> bool:
    settings = (*node.args[1:3], node.kwargs.get("p", 1), node.kwargs.get("training", True))
    return torch_name(node) == "dropout" and all(settings)


def _reduces_rows(node: Node) -> bool:
    if torch_name(node) in ("mean", "sum", "var", "norm") and tensor_of(node) is not None:
        return (node.args[1] if node.args[1:] else node.kwargs.get("dim")) in (-1, [-1], (-1,))
    return node in NORMS
