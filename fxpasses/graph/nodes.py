"""What a node calls and with which arguments, and walks over a graph."""

import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.fx import Graph, GraphModule, Node

from .. import _torch
from ..config import DeviceConstants, constants_for
from .values import device_of, value_of

T = TypeVar("T")

aten, prims = torch.ops.aten, torch.ops.prims

METADATA_READS = {"sym_size", "sym_stride", "sym_numel", "sym_storage_offset", "size", "dim"}
METADATA_READS |= {"stride", "numel", "is_contiguous", "_assert_tensor_metadata"}
METADATA_ATTRIBUTES = {"shape", "dtype", "device", "ndim", "requires_grad", "layout"}


def constants_of(graph: Graph) -> DeviceConstants:
    return constants_for(device_of(inputs_of(graph)))


def is_operator(node: Node) -> bool:
    return isinstance(node.target, _torch.OpOverload)


def has_signature(node: Node) -> bool:
    """Whether `arguments` can name them."""
    return is_operator(node) or isinstance(node.target, _torch.HigherOrderOperator)


def is_mutable(node: Node) -> bool:
    return is_operator(node) and _torch.operators.schema(node.target).is_mutable


def is_collective(node: Node) -> bool:
    """Whether `node` talks to other ranks, which must all do so in the same order."""
    namespace = getattr(node.target, "namespace", "")
    return "c10d" in namespace or namespace in ("_dtensor", "symm_mem")


def torch_name(node: Node) -> str | None:
    """The name of the PyTorch operation that `node` calls: as an operator, function or method."""
    if node.op == "call_method":
        return str(node.target)
    target: Any = getattr(node.target, "overloadpacket", node.target)
    name = getattr(target, "__name__", "")
    if isinstance(target, _torch.OpOverloadPacket):
        return name if str(target).startswith("aten.") else None
    homes = torch, torch.nn.functional, torch.Tensor
    return name if any(getattr(home, name, None) is target for home in homes) else None


def reads_only_metadata(node: Node) -> bool:
    if node.target is getattr:
        return node.args[1] in METADATA_ATTRIBUTES
    return torch_name(node) in METADATA_READS


def maker_of(node: Node) -> Node:
    """The call that returned it, if it is one of several results."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def parts_of(node: Node) -> list[Node]:
    """The results that are taken from a call with several, or else the call itself."""
    return list(node.users) if isinstance(value_of(node), tuple | list) else [node]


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
    if isinstance(op, _torch.HigherOrderOperator):
        return dict(inspect.signature(op.__call__).bind(*args, **kwargs).arguments)
    parameters = _torch.operators.schema(op).arguments
    given = {each.name: kwargs.get(each.name, each.default_value) for each in parameters}
    return given | dict(zip(given, args, strict=False))


def arguments(node: Node) -> dict[str, Any]:
    return bind(node.target, node.args, node.kwargs)


def per_dimension(convolution: Mapping[str, Any], name: str) -> list[Any]:
    """A setting among a convolution's arguments, which may be given once for all dimensions."""
    values = list(convolution[name])
    return values * (value_of(convolution["weight"]).ndim - 2) if len(values) == 1 else values


def inputs_of(graph: Graph) -> list[Node]:
    return graph.find_nodes(op="placeholder")


def examples_of(graph_module: GraphModule) -> list[Any]:
    return [value_of(node) for node in inputs_of(graph_module.graph)]


def calls_of(graph: Graph, *targets: Any) -> list[Node]:
    return [node for op in targets for node in graph.find_nodes(op="call_function", target=op)]


def outputs(graph: Graph) -> list[Any]:
    return _torch.pytree.tree_leaves(graph.output_node().args[0])


def attribute(graph_module: GraphModule, target: Any) -> Any:
    return operator.attrgetter(target)(graph_module)


def bodies_of(node: Node, owner: GraphModule) -> list[GraphModule]:
    """The graphs that a checkpoint, or another such operator, calls."""
    targets = (operand.target for operand in node.all_input_nodes if operand.op == "get_attr")
    values = (attribute(owner, target) for target in targets)
    return [value for value in values if isinstance(value, GraphModule)]


def graph_modules(graph_module: GraphModule) -> Iterator[GraphModule]:
    """The module and every graph nested in it."""
    return (module for module in graph_module.modules() if isinstance(module, GraphModule))


def reachable(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> list[T]:
    """`starts`, and all that they lead to, nearest first."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for each in found:
        for other in neighbours(each):
            if other not in seen:
                seen.add(other)
                found.append(other)
    return found


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """`nodes`, and all that they are computed from."""
    return set(reachable(nodes, lambda node: node.all_input_nodes))


def in_postorder(starts: Iterable[T], needs: Callable[[T], Iterable[T]]) -> list[T]:
    """Each of `starts` after all that it needs, depth first and in the order given."""
    order: dict[T, None] = {}
    pending = list(starts)[::-1]
    while pending:
        if lacking := [other for other in needs(pending[-1]) if other not in order]:
            pending.append(lacking[0])
        else:
            order[pending.pop()] = None
    return list(order)


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)
