"""Turning graphs into the rows of a report."""

from collections.abc import Collection

from torch.fx import GraphModule, Node

from . import _torch
from .analysis.listing import dtype_name, operation_name
from .analysis.nodes import example_sizes, nbytes, value_of
from .analysis.saved import (
    first_reader,
    gradient_nodes,
    saved_by_forward,
    saved_in_joint,
    with_views,
)
from .analysis.source import module_of, source_of
from .report import SavedTensor


def saved_in_pair(
    forward: GraphModule, backward: GraphModule, num_outputs: int, activations: Collection[int]
) -> list[SavedTensor]:
    """What a split pair saves. `activations` are the inputs that an earlier graph computed."""
    by_name = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    rows = []
    for node in saved_by_forward(forward, num_outputs):
        if node.op == "call_function" or _input_index(node) in activations:
            received = (by_name[n.name] for n in with_views(node) if n.name in by_name)
            readers = (first_reader(placeholder) for placeholder in received)
            rows.append(_row(node, next(filter(None, readers), None)))
    return rows


def saved_in_unsplit(graph_module: GraphModule) -> list[SavedTensor]:
    backward = gradient_nodes(graph_module.graph)
    saved = (node for node in saved_in_joint(graph_module.graph) if node.op == "call_function")
    return [_row(node, first_reader(node, among=backward)) for node in saved]


def _input_index(node: Node) -> int | None:
    return getattr(node.meta.get("desc"), "idx", None)


def _row(node: Node, reader: Node | None) -> SavedTensor:
    value = value_of(node)
    # An input has no line of its own, so it takes that of its first use.
    origin = node if node.op == "call_function" else next(iter(node.users), node)
    return SavedTensor(
        node=node.name,
        shape=str(list(value.shape)),
        example_shape=example_sizes(value.shape),
        dtype=dtype_name(value.dtype),
        nbytes=nbytes(value),
        needed_by=_backward_name(reader) if reader else "",
        source=source_of(origin),
        module=module_of(origin),
    )


def _backward_name(node: Node) -> str:
    """The operator as autograd called it, before any decomposition."""
    original = node.meta.get("original_aten")
    if isinstance(original, _torch.OpOverload):
        return original.overloadpacket.__name__
    return operation_name(node)
