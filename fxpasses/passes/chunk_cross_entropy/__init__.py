"""A linear head and its cross-entropy, a block of logits at a time."""

import operator

import torch
from torch.fx import GraphModule, Node

from ...graph.builder import Builder, reroute
from ...graph.nodes import outputs, torch_name, value_of
from ...pipeline import Offer, TracedContext, TracedPass
from ...pipeline.base import remark_on
from ...runtime.cross_entropy import linear_cross_entropy
from ...runtime.markers import markers
from ...runtime.returned_logits import ReturnedLogits
from ...runtime.witness import without_witness, witnessed
from ..keep_lower_peak.forms import RETURNED
from .match import Head, Mismatch, match_head


class ChunkCrossEntropy(TracedPass):
    """Compute `cross_entropy(linear(hidden))` in chunks, and never save the logits.

    1. Between the two there may be casts, slices of rows and reshapes, as in a language model.
    2. Each chunk's gradients are taken at once, so no matmul is repeated. Backward scales them.
    3. In float16 that would come before loss scaling and underflow, so backward runs the head
       again.
    4. Logits that are also returned are computed whole, once, and get their gradient outside
       the graph. Otherwise backward would be handed as many zeros.

    It declines for class weights, label smoothing, probabilities as targets and
    `reduction="none"`; when the logits feed another gradient or a write; and when the peak would
    rise. For that last choice it leaves both forms in the graph, and `KeepLowerPeak` keeps one.
    """

    def applies(self, graph_module: GraphModule, context: TracedContext) -> bool:
        # The kernel is a custom operator, which a saved program could not load without us.
        return context.compiler is not None and graph_module is context.root

    def run(self, graph_module: GraphModule, context: TracedContext) -> bool:
        modified = False
        for node in list(graph_module.graph.nodes):
            head = match_head(node) if torch_name(node) == "cross_entropy" else None
            if isinstance(head, Mismatch):
                self.remark(node, head.reason, applied=False)
            elif head is not None:
                reason = f"logits of shape {list(value_of(head.linear).shape)} are never saved"
                _offer_chunks(head, len(context.offers), context)
                context.offers.append(Offer(remark_on(self, node, reason), "the logits"))
                modified = True
        return modified


def _offer_chunks(head: Head, site: int, context: TracedContext) -> None:
    # Under autocast the product's dtype is not its operands'.
    build, dtype = Builder(head.linear), value_of(head.linear).dtype
    if head.returned is not None:
        _attach_outside(
            head, build.call("clone", build.call("to", head.operands[0], dtype)), context
        )
    forks = [node and _fork(build, node, site) for node in head.operands]
    head.linear.args, head.linear.kwargs = tuple(pair and pair[0] for pair in forks), {}
    hidden, weight, bias = (pair and build.call("to", pair[1], dtype) for pair in forks)

    readers, build = list(head.loss.users), Builder(head.loss.next, origin=head.loss)
    target, dropped = _target_of_every_row(head, hidden, build)
    is_early = dtype != torch.float16
    results = build.call(
        linear_cross_entropy(),
        *(hidden, weight, bias, target),
        *(build.call("detach", head.linear) if head.is_shared else None, None),
        *(head.ignore_index, head.is_mean, value_of(head.loss).dtype),
        [is_early and node is not None and value_of(node).requires_grad for node in head.operands],
        dropped,
    )
    loss = build.call(markers().either, head.loss, build.call(operator.getitem, results, 0), site)
    loss, witness = _both(build, build.call(witnessed(), loss, None))
    reroute(readers, head.loss, loss)
    _also_return(witness)
    context.wrappers.append(without_witness)


def _target_of_every_row(head: Head, hidden: Node, build: Builder) -> tuple[Node, Node | None]:
    """A class for each row of `hidden`, and which rows a slice drops. They get `ignore_index`."""
    if not head.slices:
        return head.target, None

    def kept_rows(node: Node) -> Node:
        for index in head.slices:
            node = build.call(operator.getitem, node, index)
        return node

    column = build.call("narrow", build.call("detach", hidden), -1, 0, 1)
    target = build.call(torch.full_like, column, head.ignore_index, dtype=torch.int64)
    kept = kept_rows(target)
    build.call("copy_", kept, build.call("reshape_as", head.target, kept))
    dropped = build.call(torch.ones_like, column, dtype=torch.bool)
    build.call("fill_", kept_rows(dropped), False)
    return target, dropped


def _attach_outside(head: Head, hidden: Node, context: TracedContext) -> None:
    assert head.returned is not None
    logits, graph = head.returned, head.returned.graph
    positions = [i for i, result in enumerate(outputs(graph)) if result is logits]
    inputs, (_, weight, bias) = graph.find_nodes(op="placeholder"), head.operands
    readers, build = list(logits.users), Builder(logits.next, origin=logits)
    reroute(readers, logits, _fork(build, logits, RETURNED)[0])
    output = graph.output_node()
    returned = outputs(graph)[positions[0]]
    reroute([output], returned, build.call("detach", logits))
    _also_return(hidden)
    context.wrappers.append(
        ReturnedLogits(positions, inputs.index(weight), bias and inputs.index(bias))
    )


def _fork(build: Builder, node: Node, site: int) -> tuple[Node, Node]:
    return _both(build, build.call(markers().fork, node, site))


def _both(build: Builder, pair: Node) -> tuple[Node, Node]:
    return build.call(operator.getitem, pair, 0), build.call(operator.getitem, pair, 1)


def _also_return(node: Node) -> None:
    node.graph.output_node().args = ((*outputs(node.graph), node),)
