"""What it costs to save each value of a joint graph, and to compute it in backward."""

import operator
from typing import NamedTuple

import torch
from torch.fx import Node

from ..graph.halves import is_to_be_rebuilt
from ..graph.nodes import data_operands, nbytes, tensor_of, value_of
from ..graph.rounding import exact_sources, is_attentions, is_sensitive, ties_of
from ..graph.storage import is_view, view_root
from .costs import bytes_passed_over, is_cheap
from .cut import Costs
from .device import constants_of
from .ownership import Ownership
from .packing import packed_bytes
from .plan import Joint
from .stock import Stock

SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float, type(None))


class PrivateCopy(NamedTuple):
    original: Node


class Prices:
    def __init__(self, joint: Joint, ownership: Ownership, stock: Stock) -> None:
        self._joint, self._ownership = joint, ownership

        def is_stocks(node: Node) -> bool:
            return node.name in stock.in_backward or is_to_be_rebuilt(node)

        def is_accepted(score: Node, statistics: list[Node]) -> bool:
            """See `round_before_attention`."""
            return is_stocks(score) or (is_attentions(statistics) and is_cheap(score))

        early = {node for node in joint.graph.nodes if node not in joint.backward}
        self.ties = ties_of(joint.graph, early, is_accepted)
        sensitive = filter(is_sensitive, joint.backward)
        operands = (operand for node in sensitive for operand in node.all_input_nodes)
        self._as_in_forward = {*exact_sources(operands, is_stocks)} & joint.forward
        self._per_byte = constants_of(joint.graph).bytes_rebuilt_per_byte_saved
        self.unknown: list[Node] = []  # Those whose value is of a kind that has no price.
        read = [operand for node in joint.backward for operand in self._operands(node)]
        self.needed = [v for v in (*read, *joint.gradients) if v not in joint.backward]

    def __call__(self, value: Node | PrivateCopy) -> Costs:
        if isinstance(value, PrivateCopy):
            return Costs(self._per_byte * nbytes(value_of(value.original)) + 1, None)
        save, compute = self._of_node(value)
        if compute is None:
            return Costs(save, None)
        return Costs(save, compute, self._operands(value), self.ties.get(value, ()))

    def _of_node(self, node: Node) -> tuple[int | None, int | None]:
        joint, value, policy = self._joint, value_of(node), node.meta.get("recompute")
        is_tuple = isinstance(value, tuple | list | dict)
        if node in joint.backward or node in joint.weights:
            return 0, None
        is_known = is_tuple or isinstance(value, torch.Tensor)
        if node.op == "get_attr" or isinstance(value, SCALARS) or not (is_known or node.args):
            return 0, None
        if not is_known:
            self.unknown.append(node)
            return None, None
        if is_to_be_rebuilt(node) or self._ownership.must_rebuild(node):
            return None, 0
        if node.op == "placeholder" or self._ownership.must_save(node):
            # The caller often holds an input or an output anyway, so it wins a tie.
            return self._saving(node) * 9 // 10, None
        if is_view(node):
            return (None, 0) if policy is None else (self._saving(view_root(node)), None)
        save = None if is_tuple else self._saving(node)
        if policy is not None or is_sensitive(node) or node in self._as_in_forward:
            return save, None
        if node not in joint.forward or node.target is operator.getitem:
            return save, 0
        return save, bytes_passed_over(node) if node in joint.cheap else None

    def _operands(self, reader: Node) -> list[Node | PrivateCopy]:
        may_read = self._ownership.may_read
        return [n if may_read(reader, n) else PrivateCopy(n) for n in data_operands(reader)]

    def _saving(self, node: Node) -> int:
        return self._per_byte * (packed_bytes(node) if tensor_of(node) is not None else 0) + 1
