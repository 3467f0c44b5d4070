"""Which of the caller's memory backward may read.

A graph's inputs and outputs are the caller's, who may write to them before backward. A write
through `.data` or NumPy, or a batch norm's update, bumps no version counter, so nothing raises.
"""

import functools
from collections.abc import Callable, Collection, Iterable

from torch.fx import Graph, GraphModule, Node

from .. import _torch, config
from ..graph.joint import (
    is_gradient_formula,
    is_tangent,
    is_to_be_recomputed,
    mutated_inputs,
    saved_by_forward,
)
from ..graph.nodes import data_operands, outputs
from ..graph.segments import steps_of
from ..graph.storage import is_view, readers_of, view_root
from ..graph.values import bytes_of, tensor_nodes, tensor_of
from ..ops.heads import factors_of
from ..ops.registry import CASTS, RANDOM

Halves = tuple[GraphModule, GraphModule]


class Stock:
    """What PyTorch's partitioner makes of a joint graph that no pass has changed.

    It is split when first asked. Nodes go by their names, which copies of a graph share.
    """

    def __init__(
        self, joint: GraphModule, num_outputs: int, split: Callable[[GraphModule], Halves]
    ) -> None:
        self.joint, self.num_outputs, self._split = joint, num_outputs, split
        self.names = {node.name for node in joint.graph.nodes}

    @functools.cached_property
    def pair(self) -> Halves:
        with _torch.partitioner.on_this_rank_alone():
            return self._split(self.joint)

    @functools.cached_property
    def saved(self) -> set[str]:
        """The owner of each block of memory that backward is handed."""
        return {node.name for node in saved_by_forward(self.pair[0], self.num_outputs)}

    @functools.cached_property
    def in_backward(self) -> set[str]:
        # A random operator that the user's checkpoint recomputes is wrapped, under another name.
        random = (n for n in self.joint.graph.nodes if n in RANDOM and is_to_be_recomputed(n))
        return {node.name for node in (*steps_of(self.pair[1].graph), *random)}


class Ownership:
    """An operator may read the caller's memory in backward only where stock's backward does.

    The one exception is the cast, for a matmul or a convolution, of one of `parameters`.
    `own` are the inputs and outputs that only pass between segments.
    """

    def __init__(
        self, graph: Graph, stock: Stock, parameters: Collection[Node], own: Collection[Node] = ()
    ) -> None:
        self._graph, self._stock = graph, stock
        self._mutated = mutated_inputs(graph)
        self._parameters = set(parameters)
        results = (node for node in outputs(graph)[: stock.num_outputs] if isinstance(node, Node))
        self._own = set(map(view_root, own))
        self._outputs = {view_root(node) for node in results} - self._own

    def _is_callers(self, root: Node) -> bool:
        is_output = root in self._outputs and not self.must_recompute(root)
        return root not in self._own and (root.op == "placeholder" or is_output)

    @functools.cached_property
    def _exposed(self) -> set[Node]:
        """What stock's backward recomputes from the caller's memory that eager's never reads.

        A write there spoils some of stock's gradients. Recomputing more would spoil others.
        Where that memory is small, as a norm's bias is, backward reads a private copy instead.
        """
        found: set[Node] = set()
        for node in self._graph.nodes:
            is_recomputed = node.name in self._stock.in_backward and not is_gradient_formula(node)
            if is_view(node) or not is_recomputed:
                continue
            roots = map(view_root, tensor_nodes(data_operands(node)))
            if any(n in found or (self._is_unread(n) and not _is_small(n, node)) for n in roots):
                found.add(node)
        return found

    def _is_unread(self, root: Node) -> bool:
        """Whether it is the caller's, and eager's backward does not read it."""
        return self._is_callers(root) and not any(map(is_gradient_formula, readers_of(root)))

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
        if root in self._mutated and not is_gradient_formula(reader):
            return False  # By the time of backward it holds other values.
        if is_tangent(root) or self.is_weights_cast(reader):
            return True
        return is_stocks and root.name in self._stock.saved

    def is_misread_by(self, steps: Iterable[Node]) -> bool:
        """Whether backward, if it ran these steps, would read what it may not."""
        return not all(self._reads_as_stock(node, n) for node in steps for n in data_operands(node))

    def must_recompute(self, node: Node) -> bool:
        """Whether `node` is an output that stock's backward computes again, and so never reads."""
        return node in self._outputs and node.name in self._stock.in_backward

    def must_save(self, node: Node) -> bool:
        """Whether `node` is an output that stock saves, and so the caller may not write to."""
        return node in self._outputs and node.name in self._stock.saved

    def is_weights_cast(self, node: Node) -> bool:
        if node not in CASTS or "device" in node.kwargs:
            return False
        root = view_root(node.all_input_nodes[0])
        is_factor = any(view_root(n) is node for user in readers_of(node) for n in factors_of(user))
        return root in self._parameters and root not in self._mutated and is_factor


def _is_small(operand: Node, reader: Node) -> bool:
    made = 0 if tensor_of(reader) is None else bytes_of(reader)
    return config.SMALL_BESIDE * bytes_of(operand) <= made
