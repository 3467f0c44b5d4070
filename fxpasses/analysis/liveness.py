"""An estimate of the memory that is alive at each step, once Inductor has fused what it can."""

import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from .nodes import nbytes, reads_only_metadata, tensor_of, value_of
from .packing import packed_bytes
from .saved import is_view

aten, prims = torch.ops.aten, torch.ops.prims

ALSO_POINTWISE = {prims.convert_element_type.default, prims.iota.default, aten.full.default}
ALSO_POINTWISE |= {aten._unsafe_index.Tensor}


class Span(NamedTuple):
    nbytes: int
    first: int
    last: int


class Peak(NamedTuple):
    nbytes: int
    alive: list[Node]
    saved: list[Node]
    order: list[Node]


def backward_peak(
    steps: Iterable[Node], computed: Collection[Node], results: Collection[Node]
) -> Peak:
    """The peak if `steps` run in order, each after the `computed` nodes that it still lacks."""
    order, saved = _schedule(steps, computed)
    held = {node: packed_bytes(node) for node in saved if _is_activation(node)}
    spans = _spans(order, held, computed, results)
    totals = _totals(spans, len(order))
    when = totals.index(max(totals))
    alive = [node for node, span in spans.items() if span.first <= when <= span.last]
    return Peak(totals[when], alive, saved, order)


def live_bytes(
    graph: Graph,
    held: Mapping[Node, int],
    *,
    copied: Collection[Node] = (),
    repeated: Collection[Node] = (),
) -> list[int]:
    """The bytes alive at each node of one half of a step, and at its end.

    `held` has the sizes of the inputs that count; those in `copied` count from their first use.
    `repeated` is what forward computed too.
    """
    order = [node for node in graph.nodes if node.op == "call_function"]
    results = graph.output_node().all_input_nodes
    spans = _spans(order, held, {*repeated, *_broadcasts(order)}, results)
    for i, node in reversed(list(enumerate(order))):
        for operand in node.all_input_nodes:
            if operand in copied and operand in spans:
                spans[operand] = spans[operand]._replace(first=i)
    # A loop writes its result over an operand of that size that it is the last to read.
    ending = {(span.last, span.nbytes): n for n, span in spans.items() if span.first < span.last}
    for i, node in enumerate(order):
        dying = ending.get((i, spans[node].nbytes)) if node in spans else None
        if dying is not None and _is_pointwise(node):
            spans[dying] = spans[dying]._replace(last=i - 1)
    return _totals(spans, len(order))[:-1]


def _broadcasts(order: list[Node]) -> set[Node]:
    """What is computed from smaller tensors alone, as a one-hot is. Inductor never stores it."""
    found: set[Node] = set()
    for node in filter(_is_pointwise, order):
        operands = (n for n in node.all_input_nodes if tensor_of(n) is not None and n not in found)
        tensor = tensor_of(node)
        if tensor is not None and all(8 * nbytes(value_of(n)) < nbytes(tensor) for n in operands):
            found.add(node)
    return found


def _spans(
    order: list[Node],
    held: Mapping[Node, int],
    computed: Collection[Node],
    results: Collection[Node],
) -> dict[Node, Span]:
    position = {node: i for i, node in enumerate(order)}
    # Views and fused operators take no memory, but keep their operands alive.
    last_use = {node: len(order) for node in results}
    stored = set(results)
    for i, node in reversed(list(enumerate(order))):
        if len(node.users) > 1 and node not in computed and not is_view(node):
            stored.add(node)  # Inductor soon stops inlining a gradient that several steps share.
        is_virtual = is_view(node) or (_is_pointwise(node) and node not in stored)
        until = last_use.get(node, i) if is_virtual else i
        needs_memory = node in stored if is_view(node) else not _is_fusible(node)
        for operand in _operands(node):
            last_use[operand] = max(last_use.get(operand, 0), until)
            stored.update([operand] if needs_memory else ())
    sizes = dict(held)
    for node in order:
        tensor = tensor_of(node)
        if tensor is not None and not is_view(node) and (node in stored or not _is_pointwise(node)):
            sizes[node] = nbytes(tensor)
    starts = {node: position.get(node, 0) for node in sizes}
    return {n: Span(sizes[n], first, last_use.get(n, first)) for n, first in starts.items()}


def _totals(spans: Mapping[Node, Span], length: int) -> list[int]:
    changes = [0] * (length + 2)
    for size, first, last in spans.values():
        changes[first] += size
        changes[last + 1] -= size
    return list(itertools.accumulate(changes))


def _schedule(steps: Iterable[Node], computed: Collection[Node]) -> tuple[list[Node], list[Node]]:
    order: dict[Node, None] = {}
    saved: dict[Node, None] = {}
    for step in steps:
        pending = [step]
        while pending:
            operands = [node for node in _operands(pending[-1]) if node not in order]
            saved.update((node, None) for node in operands if node not in computed)
            lacking = [node for node in operands if node in computed]
            if lacking:
                pending += lacking
            else:
                order[pending.pop()] = None
    return list(order), list(saved)


def _operands(node: Node) -> list[Node]:
    return [] if reads_only_metadata(node) else node.all_input_nodes


def _is_activation(node: Node) -> bool:
    return node.op == "call_function" and tensor_of(node) is not None


def _is_pointwise(node: Node) -> bool:
    is_index = str(node.target).startswith("prims._low_memory_max_pool_offsets")
    return (
        is_index
        or node.target in ALSO_POINTWISE
        or torch.Tag.pointwise in getattr(node.target, "tags", ())
    )


def _is_fusible(node: Node) -> bool:
    return _is_pointwise(node) or node.target is torch.ops.aten.sum.dim_IntList
