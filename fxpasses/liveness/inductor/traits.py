"""What one node allocates, and what kind of code Inductor makes of it."""

import enum
import operator
from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from ...graph.nodes import arguments, aten, data_operands
from ...graph.storage import is_view, readers_of
from ...graph.strides import is_dense_in, memory_order
from ...graph.values import elements_of, nbytes, tensor_of, tensors_in, value_of
from ...ops import registry
from ...ops.rounding import pointwise_ancestors


class Kind(enum.Enum):
    NOTHING = enum.auto()  # It computes no tensor.
    VIEW = enum.auto()
    STORED_VIEW = enum.auto()  # A view that needs its base in memory.
    POINTWISE = enum.auto()
    REDUCTION = enum.auto()
    STORED_LOOP = enum.auto()  # A loop that is never inlined.
    SCATTER = enum.auto()  # It writes into a copy of its first operand.
    CALL = enum.auto()


KINDS = {
    registry.NEVER_INLINED: Kind.STORED_LOOP,
    registry.VIEWS_OF_MEMORY: Kind.STORED_VIEW,
    registry.SCATTERS: Kind.SCATTER,
    registry.INLINED: Kind.POINTWISE,
}


class Traits:
    def __init__(self, node: Node) -> None:
        value = value_of(node)
        operands = [operand for operand in data_operands(node) if tensors_in([operand])]
        self.kind = kind = _kind(node, operands)
        self.operands = [] if node in registry.ALLOCATING else operands
        size, self.elements = _size(value)
        self.nbytes = 0 if node.target is aten.copy_.default else size
        # The same two for several results, by path.
        self.parts = dict(_parts(value)) if isinstance(value, tuple | list | dict) else None
        self.iterations = elements_of(operands[0]) if kind is Kind.REDUCTION else self.elements
        # How many results, and whether each is one of a row.
        self.reduction = _reduction(node, operands[0]) if kind is Kind.REDUCTION else None
        # The operands whose elements stay at their places.
        self.in_step = [n for n in operands if _reads_in_step(node, kind, n, self.iterations)]
        self.constants = [n for n in node.args if isinstance(n, int | float) and operands]
        # Whether Inductor's own code allocates its result.
        self.is_pooled = kind is not Kind.CALL or node in registry.WRITING_TO_OUT
        self.is_transcendental = node in registry.TRANSCENDENTAL


def traits_of(node: Node) -> Traits:
    """They are kept on the node, since a pass judges many plans for one graph."""
    args, traits = vars(node).get("_fxpasses_traits", (None, None))
    if traits is None or args is not node.args:
        traits = Traits(node)
        vars(node)["_fxpasses_traits"] = node.args, traits
    return traits


def feeds_only_pointwise(node: Node) -> bool:
    return all(traits_of(reader).kind is Kind.POINTWISE for reader in readers_of(node))


def _kind(node: Node, operands: list[Node]) -> Kind:
    if node.op != "call_function" or not tensors_in([node]):
        return Kind.NOTHING
    if node in registry.ALLOCATING and all(user in registry.INLINED for user in node.users):
        return Kind.NOTHING  # A loop takes only the shape of a stand-in.
    if node in registry.REDUCTIONS and len(operands) == 1:
        return Kind.REDUCTION
    is_part = (is_view(node) or node.target is operator.getitem) and operands
    listed = (kind for group, kind in KINDS.items() if node in group)
    return next(listed, Kind.VIEW if is_part else Kind.CALL)


def _reduction(node: Node, operand: Node) -> tuple[int, bool]:
    source, value = value_of(operand), value_of(node)
    dims = arguments(node).get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(source.ndim)
    is_of_rows = not source.ndim or source.ndim - 1 in [dim % source.ndim for dim in dims]
    return _size(value[0] if isinstance(value, tuple | list) else value)[1], is_of_rows


def _reads_in_step(node: Node, kind: Kind, operand: Node, iterations: int) -> bool:
    if tensor_of(operand) is None:
        return False
    if node.target in (aten.slice.Tensor, aten.slice_scatter.default):
        call = arguments(node)  # The one undoes the other, as for shifted logits.
        return not call["start"] and call["step"] == 1
    copied = tensor_of(operand.args[0]) if operand.target is aten.clone.default else None
    closes_gaps = copied is not None and not is_dense_in(copied, memory_order(copied))
    if _transposes(node) and any(user in registry.RESHAPES for user in node.users):
        # It has to move the elements, unless it undoes a copy that Inductor has skipped.
        return any(map(_transposes, pointwise_ancestors(node)))
    if kind is Kind.VIEW or kind is Kind.STORED_VIEW:
        stays = node in registry.KEEPING_ORDER and not (node in registry.RESHAPES and closes_gaps)
    else:
        stays = node not in registry.MOVING and node.target is not aten.cat.default
    return stays and elements_of(operand) == iterations


def _transposes(node: Node) -> bool:
    source = tensor_of(node.args[0]) if node.target is aten.clone.default else None
    if source is None or not is_dense_in(source, memory_order(source)):
        return False
    return not is_dense_in(source, memory_order(value_of(node)))


def _parts(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, tuple[int, int]]]:
    if isinstance(value, tuple | list | dict):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _parts(part, (*path, key))
    else:
        yield path, _size(value)


def _size(value: Any) -> tuple[int, int]:
    """Its bytes and its elements."""
    tensor = tensor_of(value)
    return (0, 0) if tensor is None else (nbytes(tensor), nbytes(tensor) // tensor.element_size())
