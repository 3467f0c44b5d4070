"""PyTorch's partitioner, and taking its place."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from .symbols import load


def has_memory_budget(joint: GraphModule) -> bool:
    keys = (key for node in joint.graph.nodes for key in (*node.meta, *node.meta.get("custom", ())))
    budget = load("functorch_config").activation_memory_budget
    return budget != 1 or any("memory_budget" in str(key) for key in keys)


def on_this_rank_alone() -> contextlib.AbstractContextManager[Any]:
    """The partitioner can be set to agree with the other ranks, which may want no report."""
    return load("functorch_config").patch(_sync_decision_cross_ranks=False)


def prepare_for_partition(joint: GraphModule) -> None:
    """The partitioner's own first steps, so that a choice made now is about the same graph."""
    joint.graph.eliminate_dead_code()
    if load("functorch_config").cse:
        joint.graph = load("cse")(joint.graph)
    load("cleanup_recompute_tags")(joint, is_default_partition=False)


@functools.cache
def partitioner_type() -> type:
    class Partitioner(load("CustomPartitionerFn")):  # type: ignore[misc]
        def __init__(self, function: Callable[..., Any], key: str | None) -> None:
            self.function, self.key = function, key

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return self.function(*args, **kwargs)

        def uuid(self) -> str | None:
            return self.key

        def __deepcopy__(self, memo: object) -> "Partitioner":
            # Inductor deep-copies its config, and `function` holds live graphs.
            return self

        def __reduce__(self) -> tuple[Any, ...]:
            # Inductor pickles its config to make cache keys.
            return str, (self.key,)

    return Partitioner
