"""A linear head and its cross-entropy, a block of logits at a time."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ... import _torch
from ...analysis.nodes import outputs, torch_name, value_of
from ..base import Pass, current_context
from . import kernel
from .match import Head, Mismatch, match_head
from .returned_logits import ReturnedLogits


class ChunkCrossEntropy(Pass):
    """Compute `cross_entropy(linear(hidden))` in chunks, and never save the logits.

    1. Between the two there may be casts, slices of rows and reshapes, as in a language model.
    2. Each chunk's gradients are taken at once, so no matmul is repeated. Backward scales them.
    3. In float16 that would come before loss scaling and underflow, so backward runs the head
       again.
    4. Logits that are also returned are computed whole, once, and get their gradient outside
       the graph. Otherwise backward would be handed as many zeros.

    It declines for class weights, label smoothing, probabilities as targets and
    `reduction="none"`; when the logits feed another gradient; and when it would save no memory.
    """

    stage = "traced"

    def rewrite(self, graph_module: GraphModule) -> bool:
        context = current_context()
        # The kernel is a custom operator, which a saved program could not load without us.
        if context.compiler is None or graph_module is not context.root:
            return False
        modified = False
        for node in list(graph_module.graph.nodes):
            head = match_head(node) if torch_name(node) == "cross_entropy" else None
            if isinstance(head, Mismatch):
                self.remark(node, head.reason, applied=False)
            elif head is not None:
                shape = list(value_of(head.linear).shape)
                self._remark(node, f"logits of shape {shape} are never saved", about=head.linear)
                _replace(head)
                modified = True
        return modified


class _Emitter:
    """Adds calls to Dynamo's graph, with the example values that its later readers expect."""

    def __init__(self, before: Node) -> None:
        self.before = before

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        graph, is_method = self.before.graph, isinstance(target, str)
        with graph.inserting_before(self.before):
            node = (graph.call_method if is_method else graph.call_function)(target, args, kwargs)
        node.meta.update(self.before.meta)
        function = getattr(torch.Tensor, target) if is_method else target
        values = torch.fx.map_arg((args, kwargs), value_of)
        with value_of(self.before).fake_mode, _torch.enable_python_dispatcher():
            node.meta["example_value"] = function(*values[0], **values[1])
        return node


def _replace(head: Head) -> None:
    # Under autocast the product's dtype is not its operands'.
    emit, dtype = _Emitter(head.linear), value_of(head.linear).dtype
    hidden, weight, bias = (node and emit("to", node, dtype) for node in head.operands)
    logits = None
    if head.is_shared:
        head.linear.args = tuple(node and emit("detach", node) for node in (hidden, weight, bias))
        head.linear.kwargs, logits = {}, head.linear
    emit, early = _Emitter(head.loss), dtype != torch.float16
    results = emit(
        kernel.operator(),
        *(hidden, weight, bias, _target_of_every_row(head, hidden, emit), logits, None),
        *(head.ignore_index, head.is_mean, value_of(head.loss).dtype),
        [early and node is not None and value_of(node).requires_grad for node in head.operands],
    )
    head.loss.replace_all_uses_with(emit(operator.getitem, results, 0))
    for node in (head.loss, *reversed(head.chain)):
        if not node.users:
            node.graph.erase_node(node)
    if head.returned:
        _attach_outside(head, hidden)


def _target_of_every_row(head: Head, hidden: Node, emit: _Emitter) -> Node:
    """A class for each row of `hidden`. Rows that a slice drops get `ignore_index`."""
    if not head.slices:
        return head.target
    column = emit("narrow", emit("detach", hidden), -1, 0, 1)
    target = emit(torch.full_like, column, head.ignore_index, dtype=torch.int64)
    kept = target
    for index in head.slices:
        kept = emit(operator.getitem, kept, index)
    emit("copy_", kept, emit("reshape_as", head.target, kept))
    return target


def _attach_outside(head: Head, hidden: Node) -> None:
    graph = head.linear.graph
    results, inputs = outputs(graph), graph.find_nodes(op="placeholder")
    graph.output_node().args = ((*results, hidden),)
    _, weight, bias = head.operands
    positions = [i for i, result in enumerate(results) if result is head.returned]
    current_context().wrappers.append(
        ReturnedLogits(positions, inputs.index(weight), bias and inputs.index(bias))
    )
