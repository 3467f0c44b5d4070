"""A segment's two halves seen as one again, and the graphs that repeat forward's work from them."""

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ... import _torch
from ...graph.builder import Builder
from ...graph.halves import ancestors, gradient_nodes, mutated_inputs
from ...graph.meta import ANCHOR, PACKED, WHY_SAVED
from ...graph.nodes import data_users, is_collective, nbytes, outputs, tensor_of, value_of
from ...graph.rounding import Ties, is_sensitive, ties_of
from ...graph.storage import is_view, view_root, with_views
from ...memory.tags import PRIVATE_COPY
from ..pack_saved_tensors.codec import unpack
from .repeatable import is_repeatable, packed_form_of, random_state_of

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Rejoined:
    """`saved` is what forward hands over. A value's place is its position there."""

    def __init__(self, forward: GraphModule, backward: GraphModule, num_saved: int) -> None:
        self.forward, self.backward = forward, backward
        results = outputs(forward.graph)
        self.results, self.saved = results[: len(results) - num_saved], results[-num_saved:]
        self.saved = self.saved if num_saved else []
        # Backward takes the sizes first.
        places = sorted(range(num_saved), key=lambda i: not is_symbolic(self.saved[i]))
        self.received = dict(zip(places, backward.graph.find_nodes(op="placeholder"), strict=False))
        self.positions = {place: position for position, place in enumerate(places)}
        self.returned = {view_root(node) for node in self.results if isinstance(node, Node)}
        self._mutated = mutated_inputs(forward.graph)
        # From a value of forward to the place at which a repeated operator may read it.
        self.offered = {n: i for i, n in enumerate(self.saved) if self._may_be_reread(i)}
        # From a node of backward to the node of forward that has the same value.
        self.twins = {self.received[place]: node for node, place in self.offered.items()}
        self.offered |= {n.args[0]: i for i, n in enumerate(self.saved) if _is_inputs_copy(n)}
        known = {_key(node): node for node in forward.graph.nodes if is_repeatable(node)}
        for node in backward.graph.nodes:
            is_alike = node.op != "placeholder" and self.twins.keys() >= {*node.all_input_nodes}
            if is_alike and (twin := known.get(_key(node, self.twins))) is not None:
                self.twins[node] = twin

    @functools.cached_property
    def as_in_forward(self) -> set[int]:
        """The places from which backward makes a choice, and so needs forward's very values."""
        nodes, late = self.backward.graph.nodes, gradient_nodes(self.backward.graph)
        read = (n for node in filter(is_sensitive, nodes) for n in node.all_input_nodes)
        sources = ancestors(node for node in read if node not in late)
        return {place for place, node in self.received.items() if node in sources}

    def ties(self) -> Ties:
        """Where backward already rebuilds scores beside saved statistics, it may go no further."""
        rebuilt = {*self.twins.values()} - {*self.offered}

        def is_accepted(score: Node, statistics: list[Node]) -> bool:
            return score in rebuilt and not self.offered.keys().isdisjoint(statistics)

        return ties_of(self.forward.graph, {*self.forward.graph.nodes}, is_accepted)

    def is_callers(self, node: Node) -> bool:
        return view_root(node).op == "placeholder" or view_root(node) in self.returned

    def owned(self) -> set[int]:
        """The places of the tensors that nothing else holds, so that backward can free them."""
        roots = Counter(map(view_root, self.saved))
        tensors = ((i, node) for i, node in enumerate(self.saved) if tensor_of(node) is not None)
        return {i for i, n in tensors if roots[view_root(n)] == 1 and not self.is_callers(n)}

    def needed(self) -> list[Node]:
        """The values of forward that backward's own steps read."""
        own = (node for node in self.backward.graph.nodes if node not in self.twins)
        return [self.twins[n] for node in own for n in node.all_input_nodes if n in self.twins]

    def backward_without(self, dropped: Collection[int]) -> GraphModule:
        """It takes the same inputs, and repeats each operator just before its result is needed."""
        inputs = self.backward.graph.find_nodes(op="placeholder")
        build = _Repeater(self, inputs, dropped)
        copies = dict(build.inputs)

        def copy_of(node: Node) -> Node:
            is_kept = node in copies and copies[node] not in build.emptied
            return copies[node] if is_kept or node not in self.twins else build(self.twins[node])

        for node in self.backward.graph.nodes:
            if node.op != "placeholder" and (node not in self.twins or not dropped):
                copies[node] = _copy(
                    node, build.graph, {n: copy_of(n) for n in node.all_input_nodes}
                )
        return self._module(build.graph)

    def remaking(
        self, wanted: Sequence[Node], dropped: Collection[int]
    ) -> tuple[GraphModule, list[int]]:
        """A graph that makes these values of forward, and the places of its inputs."""
        build = _Repeater(self, [self.received[i] for i in range(len(self.saved))], dropped)
        build.graph.output(tuple(map(build, wanted)))
        places = []
        for place, node in enumerate(build.inputs.values()):
            if node.users or is_symbolic(node):
                places.append(place)
            else:
                build.graph.erase_node(node)
        return self._module(build.graph), places

    def _may_be_reread(self, place: int) -> bool:
        """The caller may write to its own memory, unless backward reads all of that anyway."""
        node, received = self.saved[place], self.received[place]
        if tensor_of(node) is None or not self.is_callers(node) or ANCHOR in received.meta:
            return True
        read = (v for v in with_views(received) if not all(map(is_view, data_users(v))))
        sizes = (nbytes(value_of(view)) for view in read if tensor_of(view) is not None)
        return view_root(node) not in self._mutated and nbytes(value_of(node)) <= max(
            sizes, default=-1
        )

    def _module(self, graph: Graph) -> GraphModule:
        attributes: dict[str, Any] = {}
        for half in (self.forward, self.backward):
            names = (str(node.target) for node in half.graph.find_nodes(op="get_attr"))
            attributes |= {name: _torch.graphs.attribute(half, name) for name in names}
        # Inductor changes nested graphs as it compiles them.
        copy = _torch.graphs.copy_graph_module
        owned = {k: copy(v) if isinstance(v, GraphModule) else v for k, v in attributes.items()}
        module = _torch.LazyGraphModule(owned, graph)
        module.meta = dict(self.backward.meta)
        return module


class _Repeater:
    """Adds the operators of forward that lead from what is kept to a value."""

    def __init__(self, pair: Rejoined, inputs: Iterable[Node], dropped: Collection[int]) -> None:
        self.graph = Graph()
        self.inputs = {node: _copy(node, self.graph, {}) for node in inputs}
        self.emptied = {self.inputs[pair.received[place]] for place in dropped}
        for node in self.emptied:
            with value_of(node).fake_mode:
                node.meta = {"val": value_of(node).new_empty(0)}
        given = {node: self.inputs[pair.received[i]] for node, i in pair.offered.items()}
        self._made = {node: copy for node, copy in given.items() if copy not in self.emptied}

    def __call__(self, wanted: Node) -> Node:
        lacking, pending = set(), [wanted]
        while pending:
            if (node := pending.pop()) not in self._made and node not in lacking:
                lacking.add(node)
                pending += operands_to_repeat(node)
        for node in sorted(lacking):
            self._made[node] = self._repeated(node)
        return self._made[wanted]

    def _repeated(self, node: Node) -> Node:
        assert is_repeatable(node), f"{node} is neither saved nor repeatable"
        if (packed := packed_form_of(node)) is not None:
            end = self.graph.output(())
            build = Builder(end, origin=node)
            size = build.lengths(value_of(node).shape)
            unpacked = unpack(build, size, self._made[packed], node, *node.meta[PACKED])
            self.graph.erase_node(end)
            return unpacked
        if (state := random_state_of(node)) is None:
            return _copy(node, self.graph, self._made)
        drawn = node.all_input_nodes[0]
        args, kwargs = torch.fx.map_arg(
            ((state, *drawn.args), drawn.kwargs), self._made.__getitem__
        )
        again = self.graph.call_function(_torch.run_with_rng_state, args, kwargs)
        again.meta = drawn.meta | {"val": value_of(node)}
        return again


def forward_without(forward: GraphModule, num_saved: int, dropped: Collection[int]) -> GraphModule:
    """A copy that returns the ticket in their places."""
    lean = _torch.graphs.copy_graph_module(forward)
    results = outputs(lean.graph)
    first = len(results) - num_saved
    kept = (results[first] if i - first in dropped else n for i, n in enumerate(results))
    lean.graph.output_node().args = (tuple(kept),)
    lean.graph.eliminate_dead_code(lambda node: node.is_impure() or is_collective(node))
    lean.recompile()
    return lean


def operands_to_repeat(node: Node) -> list[Node]:
    if (packed := packed_form_of(node)) is not None:
        return [packed]
    state = random_state_of(node)
    return [state, *node.all_input_nodes[0].all_input_nodes] if state else node.all_input_nodes


def is_symbolic(node: object) -> bool:
    return isinstance(node, Node) and isinstance(value_of(node), SYMBOLIC)


def _is_inputs_copy(node: Node) -> bool:
    return node.meta.get(WHY_SAVED) == PRIVATE_COPY and node.all_input_nodes[0].op == "placeholder"


def _copy(node: Node, graph: Graph, copies: Mapping[Node, Node]) -> Node:
    return graph.node_copy(node, copies.__getitem__)


def _key(node: Node, twins: Mapping[Node, Node] | None = None) -> tuple[Any, str]:
    rename = twins.__getitem__ if twins is not None else lambda operand: operand
    given = torch.fx.map_arg((node.args, node.kwargs), rename)
    return node.target, repr(given)
