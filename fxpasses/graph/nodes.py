"""What a node calls, with which arguments, and what it returns."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .. import _torch

CASTS = (torch.ops.prims.convert_element_type.default, torch.ops.aten._to_copy.default)
METADATA_READS = {"sym_size", "sym_stride", "sym_numel", "sym_storage_offset", "size", "dim"}
METADATA_READS |= {"stride", "numel", "is_contiguous", "_assert_tensor_metadata"}
METADATA_ATTRIBUTES = {"shape", "dtype", "device", "ndim", "requires_grad", "layout"}


def value_of(node: object) -> Any:
    """The example value of a node, or `node` itself if it is a constant."""
    if not isinstance(node, Node):
        return node
    return node.meta.get("val", node.meta.get("example_value"))


def tensor_of(node: object) -> torch.Tensor | None:
    """The example value of a node, if it is a dense tensor."""
    value = value_of(node)
    dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return value if dense and not value.is_nested else None


def example_sizes(sizes: Sequence[Any]) -> tuple[int, ...]:
    return tuple(_torch.sizes.example_size(size) for size in sizes)


def nbytes(tensor: torch.Tensor) -> int:
    return math.prod(example_sizes(tensor.shape)) * tensor.element_size()


def is_operator(node: Node) -> bool:
    return isinstance(node.target, _torch.OpOverload)


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_collective(node: Node) -> bool:
    """Whether `node` talks to other ranks, which must all do so in the same order."""
    namespace = getattr(node.target, "namespace", "")
    return "c10d" in namespace or namespace in ("_dtensor", "symm_mem")


def torch_name(node: Node) -> str | None:
    """The name of the PyTorch operation that `node` calls: as an operator, function or method."""
    if node.op == "call_method":
        return str(node.target)
    if node.op != "call_function":
        return None
    target: Any = getattr(node.target, "overloadpacket", node.target)
    name = getattr(target, "__name__", "")
    homes = (torch.ops.aten, torch, torch.nn.functional, torch.Tensor)
    if isinstance(target, _torch.OpOverloadPacket):
        return name if str(target).startswith("aten.") else None
    return name if any(getattr(home, name, None) is target for home in homes[1:]) else None


def reads_only_metadata(node: Node) -> bool:
    if node.target is getattr:
        return node.args[1] in METADATA_ATTRIBUTES
    return torch_name(node) in METADATA_READS


def data_users(node: Node) -> list[Node]:
    return [user for user in node.users if not reads_only_metadata(user)]


def data_operands(node: Node) -> list[Node]:
    return [] if reads_only_metadata(node) else node.all_input_nodes


def input_index(node: Node) -> int | None:
    """For an input of AOTAutograd's graph, its index among the traced graph's inputs."""
    description: Any = node.meta.get("desc")
    while hasattr(description, "base"):  # A part of a tensor subclass.
        description = description.base
    return getattr(description, "idx", None)


def bind(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """An operator call's arguments by name, defaults included."""
    return {
        parameter.name: args[i]
        if i < len(args)
        else kwargs.get(parameter.name, parameter.default_value)
        for i, parameter in enumerate(_torch.operators.schema(op).arguments)
    }


def arguments(node: Node) -> dict[str, Any]:
    return bind(node.target, node.args, node.kwargs)


def per_dimension(convolution: Mapping[str, Any], name: str) -> list[Any]:
    """A setting among a convolution's arguments, which may be given once for all dimensions."""
    values = list(convolution[name])
    return values * (value_of(convolution["weight"]).ndim - 2) if len(values) == 1 else values


def outputs(graph: Graph) -> list[Any]:
    return _torch.pytree.tree_leaves(graph.output_node().args[0])


def graph_modules(graph_module: GraphModule) -> Iterator[GraphModule]:
    """The module and every graph nested in it."""
    return (module for module in graph_module.modules() if isinstance(module, GraphModule))
