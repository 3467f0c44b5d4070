"""The rule as decompositions, for views that would fail while AOTAutograd traces."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from ... import _torch
from ...errors import UnsafeRewriteError
from ...graph.describe import running_source, source_of
from ...graph.meta import TRACED_COPY
from ...graph.nodes import aten
from ...graph.strides import FALLIBLE_VIEWS, describe_layout, forbidden_view, may_overlap


class TracedCopy(NamedTuple):
    reason: str
    source: str
    stands_for_alias: bool
    # For a base whose elements overlap: whether it has been written to since.
    was_written: Callable[[], bool] | None


def is_traced_copy(node: Node) -> bool:
    return TRACED_COPY in node.meta and node.target is aten.clone.default


def refuse_overlapping_writes(graph_module: GraphModule) -> None:
    """Functionalization sums the writes to overlapping elements, which no user means."""
    for node in filter(is_traced_copy, graph_module.graph.nodes):
        copy = node.meta[TRACED_COPY]
        if copy.was_written is not None and copy.was_written():
            raise UnsafeRewriteError(
                f"{copy.source}: this view needs a copy, its base has overlapping elements (as "
                "after expand), and one of the two is written to. Call .contiguous() first."
            )
        # The graph may be pickled, and the check holds a traced tensor.
        node.meta[TRACED_COPY] = copy._replace(was_written=None)


def _copy(tensor: torch.Tensor, wanted: str, stands_for_alias: bool = True) -> torch.Tensor:
    copy = aten.clone.default(tensor, memory_format=torch.contiguous_format)
    node = _torch.tracing.traced_node(copy)
    if node is not None:
        # A backward that Dynamo did not trace is running for real, inside `autograd.grad`.
        source = _torch.tracing.in_backward() and running_source(inside="_engine_run_backward")
        node.meta[TRACED_COPY] = TracedCopy(
            f"copied: {describe_layout(tensor)} forbid {wanted}",
            source or source_of(node),
            stands_for_alias,
            _watch_writes() if stands_for_alias and may_overlap(tensor) else None,
        )
    return copy


def _watch_writes() -> Callable[[], bool] | None:
    operand = _torch.tracing.functionalized_operand()
    if operand is None:
        return None
    version = _torch.state.version_of(operand)
    return lambda: _torch.state.version_of(operand) != version


def _copy_if_forbidden(op: Any, tensor: torch.Tensor, *rest: Any) -> Any:
    wanted = forbidden_view(op, (tensor, *rest))
    if wanted is None:
        return NotImplemented
    if op is aten.view_copy.default:
        return aten.view.default(_copy(tensor, wanted, stands_for_alias=False), *rest)
    return op(_copy(tensor, wanted), *rest)


def decompositions() -> dict[Any, Callable[..., Any]]:
    views = *FALLIBLE_VIEWS, aten.view_copy.default
    return {op: functools.partial(_copy_if_forbidden, op) for op in views}
