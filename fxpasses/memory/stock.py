"""What PyTorch's partitioner makes of a joint graph that no pass has changed."""

import functools
from collections.abc import Callable

from torch.fx import GraphModule

from .. import _torch
from ..graph.halves import is_to_be_rebuilt, saved_by_forward
from ..graph.nodes import is_random

Pair = tuple[GraphModule, GraphModule]


class Stock:
    """It is split when first asked. Nodes go by their names, which copies of a graph share."""

    def __init__(
        self, joint: GraphModule, num_outputs: int, split: Callable[[GraphModule], Pair]
    ) -> None:
        self.joint, self.num_outputs, self._split = joint, num_outputs, split
        self.names = {node.name for node in joint.graph.nodes}

    def split_by(self, split: Callable[[GraphModule], Pair]) -> "Stock":
        return Stock(self.joint, self.num_outputs, split)

    @functools.cached_property
    def pair(self) -> Pair:
        with _torch.partitioner.on_this_rank_alone():
            return self._split(self.joint)

    @functools.cached_property
    def saved(self) -> set[str]:
        """The owner of each block of memory that backward is handed."""
        return {node.name for node in saved_by_forward(self.pair[0], self.num_outputs)}

    @functools.cached_property
    def in_forward(self) -> set[str]:
        return _calls(self.pair[0])

    @functools.cached_property
    def in_backward(self) -> set[str]:
        # A random operator that the user's checkpoint repeats is wrapped, under another name.
        random = filter(is_random, self.joint.graph.nodes)
        return _calls(self.pair[1]) | {n.name for n in random if is_to_be_rebuilt(n)}


def _calls(graph_module: GraphModule) -> set[str]:
    return {node.name for node in graph_module.graph.nodes if node.op == "call_function"}
