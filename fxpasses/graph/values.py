"""The example value of a node: its tensors, and their sizes. Nothing here adds a guard."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .. import _torch


def value_of(node: object) -> Any:
    """The example value of a node, or `node` itself if it is a constant."""
    return node.meta.get("val", node.meta.get("example_value")) if isinstance(node, Node) else node


def tensor_of(node: object) -> torch.Tensor | None:
    """The example value of a node, if it is a dense tensor."""
    value = value_of(node)
    dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return value if dense and not value.is_nested else None


def tensors_in(nodes: Iterable[object]) -> list[torch.Tensor]:
    """Among the nodes' example values, tuples' parts included."""
    leaves = [value_of(node) for node in nodes]
    if any(isinstance(leaf, tuple | list | dict) for leaf in leaves):  # Flattening is slow.
        leaves = _torch.pytree.tree_leaves(leaves)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def tensor_nodes(values: Iterable[Any]) -> list[Node]:
    """The nodes among `values` that are dense tensors."""
    return [node for node in values if isinstance(node, Node) and tensor_of(node) is not None]


def example_sizes(sizes: Sequence[Any]) -> tuple[int, ...]:
    return tuple(_torch.sizes.example_size(size) for size in sizes)


def nbytes(tensor: torch.Tensor) -> int:
    return math.prod(example_sizes(tensor.shape)) * tensor.element_size()


def bytes_of(node: object) -> int:
    """Of the dense tensors in a node's example value."""
    return sum(nbytes(tensor) for tensor in tensors_in([node]) if tensor_of(tensor) is not None)


def elements_of(node: object) -> int:
    """Of its largest tensor."""
    return max((math.prod(example_sizes(t.shape)) for t in tensors_in([node])), default=0)


def is_symbolic(node: object) -> bool:
    return isinstance(value_of(node), torch.SymInt | torch.SymFloat | torch.SymBool)


def sizes_among(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if isinstance(value_of(node), torch.SymInt)]


def requires_grad(node: object) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in([node]))


def device_of(nodes: Iterable[Node]) -> torch.device:
    """The accelerator, if any of them is on one."""
    devices = (tensor.device for tensor in tensors_in(nodes) if not tensor.is_cpu)
    return next(devices, torch.device("cpu"))


def shape_of(node: Node) -> Sequence[Any]:
    return tensors_in([node])[0].shape


def are_equal(first: Any, second: Any) -> bool:
    return bool(statically_known_true(first == second))


def has_shape(node: Node, shape: Sequence[Any]) -> bool:
    if tensor_of(node) is None or len(shape_of(node)) != len(shape):
        return False
    return all(map(are_equal, shape_of(node), shape))
