"""Following the heads' results through the graph, for as long as each row stays by itself."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.fx import Graph, Node

from ... import config
from ...graph.describe import operation_name
from ...graph.joint import is_tangent
from ...graph.nodes import arguments, aten, data_operands
from ...graph.storage import is_view, view_root
from ...graph.strides import is_dense_in
from ...graph.values import are_equal, example_sizes, has_shape, shape_of, tensors_in, value_of
from ...ops.axes import Layout, Reading, Use, possible_layouts, reading, whole
from ...ops.rounding import is_sensitive, pointwise_ancestors, statistics
from .restate import restate_reduction

# Loops run in the order of their stages. A whole number apart, they have an operator between them.
BACKWARD = 1000.0


class Refusal(Exception):
    """These heads' results have to stay whole, because of `node`."""

    def __init__(self, heads: Iterable[Node], node: Node, reason: str) -> None:
        self.heads, self.node, self.reason = set(heads), node, reason


class Member(NamedTuple):
    """A value that a loop can compute for a tile of rows."""

    layout: Layout
    stage: float  # Of the first loop that can.
    heads: frozenset[Node]  # Those that it comes from within that loop.
    is_wide: bool


class Product(NamedTuple):
    """A matmul that reads a wide tensor, as both gradients of a head do."""

    wide: Node
    factor: Node
    sums_rows: bool
    is_transposed: bool  # Whether the wide tensor is the right factor.


@dataclass
class Loop:
    stage: float
    heads: set[Node] = field(default_factory=set)
    results: list[Node] = field(default_factory=list)  # The members that leave it.
    tails: dict[Node, Product] = field(default_factory=dict)


class Regions:
    """The tails in `postponed` get a loop of their own, after that which could have run them."""

    def __init__(
        self, graph: Graph, heads: Collection[Node], postponed: Collection[Node] = ()
    ) -> None:
        self.members: dict[Node, Member] = {}
        self.loops: list[Loop] = []
        self._widths = [shape_of(head)[1] for head in heads]
        self._postponed = postponed
        self._ready: dict[Node, float] = {}  # The first stage that can have a value as an input.
        node = next(iter(graph.nodes))
        while node.op != "output":
            before = node.prev
            if node in heads:
                self._start(node)
            elif not self._follow(node):
                node = before  # It has been restated, and its new form comes next.
            node = node.next
        self._leave(node)
        self.loops.sort(key=lambda loop: loop.stage)
        self.maxima = {node for _, derived in statistics(graph) for node in derived}
        # Each choice, and the differences that it reads.
        choices = filter(is_sensitive, graph.nodes)
        chosen = {n for choice in choices for n in (choice, *pointwise_ancestors(choice))}
        meeting = statistics(graph, chosen.__contains__)
        self.thresholds = {node for _, derived in meeting for node in derived}

    def ready(self, node: Node) -> float:
        return self._ready.get(node, 0.0)

    def is_wide(self, width: object) -> bool:
        return config.NARROWING * example_sizes([width])[0] > min(example_sizes(self._widths))

    def has(self, use: Use) -> bool:
        """Whether a loop has the tensor in the layout in which it is read."""
        member = self.members.get(use.node)
        if member is None or use.is_broadcast:
            return False
        classes, missing = member.layout.classes, len(use.shape) - len(shape_of(use.node))
        classes = None if classes is None else classes + missing
        return use.layout == Layout(classes, member.layout.cuts)

    def stage_for(self, use: Use) -> float:
        """The first at which a loop can read it."""
        return self.members[use.node].stage if self.has(use) else self.ready(use.node)

    def _start(self, head: Node) -> None:
        call = arguments(head)
        is_plain = (call.get("alpha", 1), call.get("beta", 1)) == (1, 1)
        has_bias = head.target is aten.addmm.default
        is_plain &= not has_bias or has_shape(call["self"], shape_of(head)[1:])
        if shape_of(head)[2:] or not is_plain:
            raise Refusal([head], head, "the head's bias is not one for each class")
        if wide := self._wide_operands(head):
            raise Refusal([head], wide[0], "another head reads its result")
        stage = max(map(self.ready, head.all_input_nodes))
        self._admit(head, Member(Layout(1), stage, frozenset([head]), True))

    def _admit(self, node: Node, member: Member) -> None:
        self.members[node], self._ready[node] = member, member.stage + 1

    def _wide_operands(self, node: Node) -> list[Node]:
        return [n for n in data_operands(node) if n in self.members and self.members[n].is_wide]

    def _follow(self, node: Node) -> bool:
        operands = data_operands(node)
        latest = max(map(self.ready, operands), default=0)
        self._ready[node] = BACKWARD if is_tangent(node) else latest
        known, wide = [n for n in operands if n in self.members], self._wide_operands(node)
        if not known:
            return True
        for operand in (wide or known) if tensors_in([node]) else ():
            for layout in possible_layouts(node, self.members[operand].layout):
                found = reading(node, layout)
                if found and self._join(node, layout, found, wide):
                    return True
        if not wide:
            return True
        if restate_reduction(node, self.members[wide[0]].layout):
            return False
        if not self._add_tail(node, wide):
            heads = (head for operand in wide for head in self.members[operand].heads)
            raise Refusal(heads, node, f"`{operation_name(node)}` needs more than a row of them")
        return True

    def _join(self, node: Node, layout: Layout, found: Reading, wide: list[Node]) -> bool:
        inside = [use for use in found.uses if self.has(use)]
        if not inside or any(use.node in wide and not self.has(use) for use in found.uses):
            return False
        width = whole(node, layout).width
        widths = [1, *(use.width for use in inside), *self._widths]
        if not (wide or any(are_equal(width, other) for other in widths)):
            return False  # It spreads a row's value over something else, such as the hidden state.
        stage = max(map(self.stage_for, found.uses))
        operands = [self.members[use.node] for use in inside]
        heads = frozenset().union(*(n.heads for n in operands if n.is_wide or n.stage == stage))
        if not heads:
            return False  # It needs only what earlier loops have returned.
        # Several results leave a loop one by one.
        is_wide = self.is_wide(width) or bool(wide and isinstance(value_of(node), tuple | list))
        self._admit(node, Member(layout, stage, heads, is_wide))
        if wide and not self.members[node].is_wide:
            self._loop(stage, heads).results.append(node)
        return True

    def _add_tail(self, node: Node, wide: list[Node]) -> bool:
        if node.target is not aten.mm.default or len(wide) > 1 or len(node.all_input_nodes) < 2:
            return False
        member, is_right = self.members[wide[0]], node.args[1] is wide[0]
        if member.layout.cuts:
            return False
        factor = node.all_input_nodes[not is_right]
        stage = max(member.stage, self.ready(factor)) + 0.5 * (node in self._postponed)
        sums_rows = member.layout.classes == is_right
        self._loop(stage, member.heads).tails[node] = Product(wide[0], factor, sums_rows, is_right)
        self._ready[node] = stage + 1
        return True

    def _leave(self, output: Node) -> None:
        """A wide tensor that is returned is written a tile at a time, and so exists once."""
        for node in dict.fromkeys(map(view_root, self._wide_operands(output))):
            member, value = self.members[node], value_of(node)
            is_plain = member.layout == Layout(value.ndim - 1) and not is_view(node)
            if not (is_plain and is_dense_in(value, range(value.ndim))):
                raise Refusal(member.heads, node, "they are returned in another layout")
            self._loop(member.stage, member.heads).results.append(node)

    def _loop(self, stage: float, heads: Collection[Node]) -> Loop:
        """The one that runs these heads at this stage."""
        merged = Loop(stage, set(heads))
        for loop in [n for n in self.loops if n.stage == stage and not n.heads.isdisjoint(heads)]:
            self.loops.remove(loop)
            merged.heads |= loop.heads
            merged.results += loop.results
            merged.tails |= loop.tails
        self.loops.append(merged)
        return merged
