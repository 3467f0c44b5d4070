"""Which nodes Inductor gives memory of their own, and which it inlines into their readers."""

import operator
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.fx import Node

from ... import config
from ...graph.nodes import aten
from ...graph.values import value_of
from ..graph_pair import GraphPair
from .traits import Kind, feeds_only_pointwise, traits_of


@dataclass(eq=False)
class Buffer:
    node: Node
    nbytes: int
    elements: int
    # Whether Inductor's own code allocates it, and may so take it from those that it has freed.
    is_pooled: bool = False
    is_part: bool = False  # Of a call's several results. Such a buffer is never reused.

    @property
    def size(self) -> tuple[int, int]:
        return self.nbytes, self.elements


@dataclass(eq=False)
class Kernel:
    """A generated loop over `elements`, or with None a call of a library."""

    elements: int | None
    reads: dict[Buffer, bool]  # True if the loop reads each element in its own turn, and only then.
    writes: list[Buffer]
    reduction: tuple[int, bool] | None = None
    members: list["Kernel"] = field(default_factory=list)  # The loops that were fused into it.
    call: Node | None = None


class Expression(NamedTuple):
    reads: Mapping[Buffer, bool]
    operations: int = 0  # One bit for each node that is inlined, and for each constant.
    is_transcendental: bool = False


class Lowering:
    """Turns one half of a step into kernels, by the rules of Inductor's lowering."""

    def __init__(self, pair: GraphPair, inputs: Mapping[Node, Buffer], *, is_forward: bool) -> None:
        self.kernels: list[Kernel] = []
        self._pair, self._constants = pair, pair.constants
        self._sizes = pair.packed_sizes if is_forward else {}
        self._waits = {} if is_forward else pair.waits
        self._buffers: dict[Node, Buffer] = dict(inputs)
        self._expressions: dict[Node, Expression] = {}
        self._views: dict[Node, tuple[Node, bool]] = {}  # Each one's base, and if it keeps order.
        self._parts: dict[Node, Mapping[Any, Buffer]] = {}
        self._relaid: dict[Node, Buffer] = {}
        self._bits: dict[object, int] = {}

    def lower(self, nodes: Sequence[Node], results: Iterable[Node]) -> None:
        results, relaid, fuses = dict.fromkeys(results), self._pair.relaid, self._pair.fuses
        readers = Counter(operand for node in nodes for operand in traits_of(node).operands)
        sums = self._fused_sums(nodes, readers, results) if fuses else {}
        products = set(sums.values())
        for node in (node for node in nodes if node not in products):
            kind = traits_of(node).kind
            if node in sums:
                others = [n for n in traits_of(node).operands if n is not sums[node]]
                self._add_call(node, [*others, *traits_of(sums[node]).operands])
            elif node.target is operator.getitem and node.args[0] in self._parts:
                self._add_part(node)
            elif kind is Kind.VIEW or kind is Kind.STORED_VIEW:
                self._add_view(node)
            elif kind is Kind.CALL or not (fuses or kind is Kind.NOTHING):
                self._add_call(node, traits_of(node).operands, relaid.get(node, ()))
            elif kind is Kind.SCATTER:
                self._add_scatter(node)
            elif kind is not Kind.NOTHING:
                self._add_loop(node)
            if node in results or self._is_worth_storing(node, readers[node]):
                self.stored(node)

    def stored(self, node: Node) -> Buffer | None:
        """The memory that holds `node`. None for the caller's own, and for what is no tensor."""
        base, _ = self._views.get(node, (node, True))
        if base in self._expressions:
            traits, reads = traits_of(base), dict(self._expressions.pop(base).reads)
            size = self._sizes.get(base, traits.nbytes)
            self._buffers[base] = Buffer(base, size, traits.elements, is_pooled=True)
            self.kernels.append(Kernel(traits.elements, reads, [self._buffers[base]]))
        return self._buffers.get(base)

    def in_new_layout(self, node: Node) -> Buffer:
        if node not in self._relaid:
            traits, count = traits_of(node), len(self.kernels)
            self.stored(node)
            for kernel in self.kernels[count:]:
                as_traced = set(map(self.stored, self._relaid))  # It can overwrite only their like.
                kernel.reads = {b: step and b in as_traced for b, step in kernel.reads.items()}
            self._relaid[node] = Buffer(node, traits.nbytes, traits.elements, is_pooled=True)
            reads = dict.fromkeys(self._expression(node).reads, False)
            self.kernels.append(Kernel(traits.elements, reads, [self._relaid[node]]))
        return self._relaid[node]

    def _fused_sums(
        self, nodes: Sequence[Node], readers: Counter[Node], results: Collection[Node]
    ) -> dict[Node, Node]:
        """Each sum that becomes `addmm`, with the product that then runs at the sum's place."""
        here, waiting = set(nodes), {*self._waits, *self._waits.values()}
        sums = {}
        for node in (node for node in nodes if node.target is aten.add.Tensor):
            operands = traits_of(node).operands
            is_alike = len(operands) == 2 and len({value_of(n).dtype for n in operands}) == 1
            if is_alike and (self._constants.fuses_every_sum or not feeds_only_pointwise(node)):
                for operand in reversed(operands):
                    is_own = readers[operand] == 1 and operand not in results and operand in here
                    if is_own and operand.target is aten.mm.default and operand not in waiting:
                        sums[node] = operand
        return sums

    def _add_part(self, node: Node) -> None:
        whole = self._parts[node.all_input_nodes[0]]
        parts = {path[1:]: buffer for path, buffer in whole.items() if path[0] == node.args[1]}
        if () in parts:
            self._buffers[node] = parts[()]
            self._buffers[node].node = node
        else:
            self._parts[node] = parts

    def _add_view(self, node: Node) -> None:
        traits = traits_of(node)
        operand = traits.operands[0]
        base, keeps_order = self._views.get(operand, (operand, True))
        self._views[node] = base, keeps_order and operand in traits.in_step
        if traits.kind is Kind.STORED_VIEW:
            self.stored(node)

    def _add_call(self, node: Node, operands: Sequence[Node], relaid: Sequence[Node] = ()) -> None:
        given = (self.in_new_layout(n) if n in relaid else self.stored(n) for n in operands)
        reads = dict.fromkeys(filter(None, given), False)
        writes = self._allocate(node)
        self.kernels.append(Kernel(None, reads, writes, call=node))
        if node in self._waits:
            awaited = self._buffers[self._waits[node]]
            self._expressions[node] = Expression({writes[0]: True, awaited: False})

    def _add_scatter(self, node: Node) -> None:
        traits = traits_of(node)
        base, *others = traits.operands
        copy = Buffer(node, traits.nbytes, traits.elements, is_pooled=True)
        self.kernels.append(Kernel(traits.elements, dict(self._expression(base).reads), [copy]))
        reads = {buffer: False for operand in others for buffer in self._expression(operand).reads}
        self.kernels.append(Kernel(None, reads | {copy: True}, self._allocate(node)))

    def _add_loop(self, node: Node) -> None:
        traits = traits_of(node)
        reads: dict[Buffer, bool] = {}
        operations, is_transcendental = 0, traits.is_transcendental
        for operation in (node, *traits.constants):
            operations |= 1 << self._bits.setdefault(operation, len(self._bits))
        for operand in traits.operands:
            if node.target is not aten.cat.default and self._is_slow_to_repeat(operand, node):
                self.stored(operand)
            source = self._expression(operand)
            in_step = operand in traits.in_step
            for buffer, is_in_step in source.reads.items():
                reads[buffer] = reads.get(buffer, True) and is_in_step and in_step
            operations |= source.operations
            is_transcendental |= source.is_transcendental
        if traits.kind is Kind.POINTWISE:
            self._expressions[node] = Expression(reads, operations, is_transcendental)
        else:
            writes = self._allocate(node)
            if traits.reduction and not traits.reduction[1] and self._constants.groups_loops:
                reads = dict.fromkeys(reads, False)  # On a CPU it walks down the columns, alone.
            self.kernels.append(Kernel(traits.iterations, reads, writes, traits.reduction))

    def _allocate(self, node: Node) -> list[Buffer]:
        traits = traits_of(node)
        if traits.parts is not None:
            flags = traits.is_pooled, not traits.is_pooled
            self._parts[node] = {k: Buffer(node, *size, *flags) for k, size in traits.parts.items()}
            return list(self._parts[node].values())
        size = self._sizes.get(node, traits.nbytes)
        self._buffers[node] = Buffer(node, size, traits.elements, traits.is_pooled)
        return [self._buffers[node]]

    def _expression(self, node: Node) -> Expression:
        base, keeps_order = self._views.get(node, (node, True))
        if base in self._expressions:
            expression = self._expressions[base]
        else:
            if base not in self._buffers:  # The caller's: it takes no memory of the step's.
                self._buffers[base] = Buffer(base, 0, traits_of(base).elements)
            expression = Expression({self._buffers[base]: True})
        if keeps_order:
            return expression
        return expression._replace(reads=dict.fromkeys(expression.reads, False))

    def _is_slow_to_repeat(self, operand: Node, reader: Node) -> bool:
        """Whether the reader broadcasts an expression that Inductor would rather compute once."""
        base, _ = self._views.get(operand, (operand, True))
        is_slow = base in self._expressions and self._is_slow(self._expressions[base])
        return is_slow and 2 * traits_of(base).elements <= traits_of(reader).iterations

    def _is_slow(self, expression: Expression) -> bool:
        return expression.is_transcendental and self._constants.stores_transcendentals

    def _is_worth_storing(self, node: Node, readers: int) -> bool:
        expression = self._expressions.get(self._views.get(node, (node,))[0])
        if expression is None:
            return False
        constants, reads = self._constants, len(expression.reads)
        operations = expression.operations.bit_count() + reads
        if operations > constants.most_inlined_operations or reads > constants.most_inlined_reads:
            return True
        return readers > 1 and (self._is_slow(expression) or reads > config.MOST_SHARED_READS)
