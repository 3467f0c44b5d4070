"""Which nodes of a functional graph share memory."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef

from .nodes import aten, data_users, reachable
from .values import tensor_of, tensors_in


def is_view(node: Node) -> bool:
    """Whether a node of a functional graph is a view of its first argument."""
    if node.target is operator.getitem:
        return isinstance(node.args[0], Node) and is_view(node.args[0])
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def view_root(node: Node) -> Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def with_views(node: Node) -> list[Node]:
    """`node` and every view made from it."""
    return reachable([node], lambda each: filter(is_view, each.users))


def readers_of(node: Node) -> list[Node]:
    """What computes with `node`, or returns it, directly or through views."""
    return [user for view in with_views(node) for user in data_users(view) if not is_view(user)]


def storage_of(tensor: torch.Tensor) -> Any:
    """Inside a transform of `torch.func` a tensor is a wrapper, which has none of its own."""
    return StorageWeakRef(torch.func.debug_unwrap(tensor).untyped_storage())


def storages_of(nodes: Iterable[object]) -> set[Any]:
    """Those of the example values, which share memory as the real ones will."""
    return {storage_of(tensor) for tensor in tensors_in(nodes) if tensor_of(tensor) is not None}
