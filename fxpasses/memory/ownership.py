"""Which of the caller's memory backward may read.

A graph's inputs and outputs are the caller's, who may write to them before backward. A write
through `.data` or NumPy, or a batch norm's update, bumps no version counter, so nothing raises.
"""

import functools
from collections.abc import Collection, Iterable

from torch.fx import Graph, Node

from ..graph.halves import is_tangent, mutated_inputs
from ..graph.nodes import CASTS, data_operands, nbytes, outputs, tensor_of, value_of
from ..graph.storage import is_view, readers_of, view_root
from .costs import factors_of
from .stock import Stock

# A float32 weight of this size has a cast of 64 KiB.
LARGEST_COPIED_BYTES = 128 * 1024
# An operand is small if its reader's result is this many times as large.
SMALL_BESIDE = 16


def may_cast_again(weight: object) -> bool:
    """Under a budget. A small weight's cast is saved, which survives any write to the weight."""
    tensor = tensor_of(weight)
    return tensor is not None and nbytes(tensor) > LARGEST_COPIED_BYTES


class Ownership:
    """An operator may read the caller's memory in backward only where stock's backward does.

    The one exception is the cast, for a matmul or a convolution, of a large one of `parameters`.
    Only a budget names any. `own` are the inputs and outputs that only pass between segments.
    """

    def __init__(
        self, graph: Graph, stock: Stock, parameters: Collection[Node], own: Collection[Node] = ()
    ) -> None:
        self._graph, self._stock = graph, stock
        self._mutated = mutated_inputs(graph)
        self._parameters = {node for node in parameters if may_cast_again(value_of(node))}
        results = (node for node in outputs(graph)[: stock.num_outputs] if isinstance(node, Node))
        self._own = set(map(view_root, own))
        self._outputs = {view_root(node) for node in results} - self._own

    def _is_callers(self, root: Node) -> bool:
        is_output = root in self._outputs and not self.must_rebuild(root)
        return root not in self._own and (root.op == "placeholder" or is_output)

    @functools.cached_property
    def _exposed(self) -> set[Node]:
        """What stock's backward rebuilds from memory of the caller's that eager's never reads.

        A write there spoils some of stock's gradients. Rebuilding more from it would spoil others.
        Where that memory is small, as a norm's bias is, backward reads a private copy instead.
        """
        found: set[Node] = set()
        for node in self._graph.nodes:
            if node.name not in self._stock.in_backward or _is_backwards(node) or is_view(node):
                continue
            roots = [view_root(n) for n in data_operands(node) if tensor_of(n) is not None]
            if any(n in found or (self._is_unread(n) and not _is_small(n, node)) for n in roots):
                found.add(node)
        return found

    def _is_unread(self, root: Node) -> bool:
        """Whether it is the caller's, and eager's backward does not read it."""
        return self._is_callers(root) and not any(map(_is_backwards, readers_of(root)))

    def may_read(self, reader: Node, operand: Node) -> bool:
        """Whether `reader`, run in backward, may have `operand` without a private copy."""
        if not self._reads_as_stock(reader, operand):
            return False
        root = view_root(operand)
        is_copied = tensor_of(root) is not None and _is_small(root, reader) and not is_view(reader)
        return not (is_copied and reader.name in self._stock.in_backward and self._is_unread(root))

    def _reads_as_stock(self, reader: Node, operand: Node) -> bool:
        if is_view(reader) or tensor_of(operand) is None:
            return True
        root = view_root(operand)
        # What a pass has added stands for a step of stock's backward.
        is_stocks = reader.name in self._stock.in_backward or reader.name not in self._stock.names
        if not self._is_callers(root):
            return is_stocks or root not in self._exposed
        if root in self._mutated and not _is_backwards(reader):
            return False  # By the time of backward it holds other values.
        if is_tangent(root) or self.is_weights_cast(reader):
            return True
        return is_stocks and root.name in self._stock.saved

    def is_misread_by(self, steps: Iterable[Node]) -> bool:
        """Whether backward, if it ran these steps, would read what it may not."""
        return not all(self._reads_as_stock(node, n) for node in steps for n in data_operands(node))

    def must_rebuild(self, node: Node) -> bool:
        """Whether `node` is an output that stock's backward computes again, and so never reads."""
        return node in self._outputs and node.name in self._stock.in_backward

    def must_save(self, node: Node) -> bool:
        """Whether `node` is an output that stock saves, and so the caller may not write to."""
        return node in self._outputs and node.name in self._stock.saved

    def is_weights_cast(self, node: Node) -> bool:
        if node.target not in CASTS or "device" in node.kwargs:
            return False
        root = view_root(node.all_input_nodes[0])
        is_factor = any(view_root(n) is node for user in readers_of(node) for n in factors_of(user))
        return root in self._parameters and root not in self._mutated and is_factor


def _is_backwards(node: Node) -> bool:
    return "backward" in node.meta.get("partitioner_tag", "")


def _is_small(operand: Node, reader: Node) -> bool:
    made = 0 if tensor_of(reader) is None else nbytes(value_of(reader))
    return SMALL_BESIDE * nbytes(value_of(operand)) <= made
