"""The sizes of a graph that depend on data, and when a budget gets to know each."""

import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from .. import _torch
from ..graph.nodes import value_of
from ..graph.segments import Segment
from ..graph.source import source_of
from ..graph.storage import tensors_in


class DataSizes:
    """A size is planned for once it is known, if only one operator of its segment depends on it.

    Any other counts at the most that it can be.
    """

    def __init__(self, segments: Sequence[Segment]) -> None:
        # By segment, the symbols that it tells.
        self.told = [[_torch.sizes.expression(value_of(n)) for n in s.told] for s in segments]
        self.examples: dict[Any, int] = {}  # Of those that are told in time.
        self.unbounded = ""  # Why no budget can be promised, if that is so.
        for segment, told in zip(segments, self.told, strict=True):
            for symbol, node in zip(told, segment.told, strict=True):
                makers = (n for n in segment.steps if n.target is not operator.getitem or _binds(n))
                if sum(symbol in _symbols_of(maker) for maker in makers) <= 1:
                    self.examples[symbol] = _torch.sizes.example_size(value_of(node))
            for node in segment.steps:
                bounds = _symbols_of(node).items()
                if any(bound is None and symbol not in self.examples for symbol, bound in bounds):
                    self.unbounded = self.unbounded or _no_bound(node)


def _binds(node: Node) -> bool:
    return bool(node.meta.get("unbacked_bindings"))


def _symbols_of(node: Node) -> dict[Any, int | None]:
    sizes = (size for tensor in tensors_in([node]) if not tensor.is_nested for size in tensor.shape)
    return {s: bound for size in sizes for s, bound in _torch.sizes.symbols_from_data(size).items()}


def _no_bound(node: Node) -> str:
    return (
        f"memory_budget cannot be promised: the size of a tensor at {source_of(node)} depends on "
        "data and has no bound, and the graph cannot be cut there to wait for it. State a bound, "
        "as in torch._check(rows.size(0) <= 4096)"
    )
