"""The symbolic sizes of a graph, and when a step gets to know each."""

import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from .. import _torch
from ..graph.describe import source_of
from ..graph.segments import Segment
from ..graph.values import tensor_of, tensors_in, value_of

Sizes = tuple[int, ...]


class Symbols:
    """One that depends on data is planned for once it is told, if only one operator of its segment
    depends on it. Any other counts at the most that it can be.
    """

    def __init__(self, inputs: Sequence[Node], segments: Sequence[Segment]) -> None:
        self._places = _places_of_symbols(inputs)
        self._told = [[_torch.sizes.expression(value_of(n)) for n in s.told] for s in segments]
        self._examples: dict[Any, int] = {}  # Of those that are told in time.
        self.unbounded = ""  # Why no budget can be promised, if that is so.
        for segment, told in zip(segments, self._told, strict=True):
            for symbol, node in zip(told, segment.told, strict=True):
                makers = (n for n in segment.steps if n.target is not operator.getitem or _binds(n))
                if sum(symbol in _symbols_of(maker) for maker in makers) <= 1:
                    self._examples[symbol] = _torch.sizes.example_size(value_of(node))
            for node in segment.steps:
                bounds = _symbols_of(node).items()
                if any(bound is None and symbol not in self._examples for symbol, bound in bounds):
                    self.unbounded = self.unbounded or _no_bound(node)
        self._all = [*self._places, *self._examples]

    def sizes_of(self, args: Sequence[Any]) -> Sizes:
        sizes = (args[i] if dim is None else args[i].size(dim) for i, dim in self._places.values())
        return (*map(_torch.sizes.example_size, sizes), *self._examples.values())

    def before_told(self, sizes: Sizes) -> Sizes:
        """With the least for each size that will be told before anything else is made of it."""
        return (*sizes[: len(self._places)], *[1] * len(self._examples))

    def once_told(self, sizes: Sizes, segment: int, told: Sequence[int]) -> Sizes:
        known = dict(zip(self._told[segment], told, strict=True))
        return tuple(known.get(*pair) for pair in zip(self._all, sizes, strict=True))

    def assuming(self, sizes: Sizes) -> Any:
        return _torch.sizes.assuming(dict(zip(self._all, sizes, strict=True)))


def _places_of_symbols(inputs: Sequence[Node]) -> dict[Any, tuple[int, int | None]]:
    """For each symbolic size, an input that is it, or an input and the dimension that is."""
    places: dict[Any, tuple[int, int | None]] = {}
    for index, value in enumerate(map(value_of, inputs)):
        sizes = enumerate(value.shape) if tensor_of(value) is not None else [(None, value)]
        for dim, size in sizes:
            if getattr(_torch.sizes.expression(size), "is_Symbol", False):
                places.setdefault(_torch.sizes.expression(size), (index, dim))
    return places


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
