"""Which inputs one node may write to or return an alias of. Unknown calls may do both."""

import builtins
import functools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from .. import _torch
from ..graph.nodes import (
    arguments,
    bodies_of,
    inputs_of,
    is_operator,
    reads_only_metadata,
    torch_name,
)
from ..graph.segments import steps_of
from ..graph.storage import storages_of
from .registry import UNDECLARED_ALIASES, is_custom

ALIASING_MODULES = ("Identity", "Flatten", "Unflatten", "Dropout")
PYTHON_WRITES = {
    *(operator.setitem, operator.iadd, operator.isub, operator.imul, operator.itruediv),
    *(operator.ifloordiv, operator.imod, operator.ipow, operator.iand, operator.ior),
    *(operator.ixor, operator.ilshift, operator.irshift, operator.imatmul),
}
PYTHON_ALIASES = {operator.getitem, operator.pos, getattr}


class Effects(NamedTuple):
    aliased: list[Node]
    written: list[Node]


def effects_of(node: Node) -> Effects:
    graph_module: Any = node.graph.owning_module
    inputs = node.all_input_nodes
    first = _nodes(node.args[:1]) if node.args else inputs
    if node.op in ("placeholder", "get_attr", "output") or reads_only_metadata(node):
        return Effects([], [])
    if is_operator(node):
        return _operator_effects(node)
    if node.op == "call_module":
        return _module_effects(graph_module.get_submodule(str(node.target)), inputs)
    if isinstance(node.target, _torch.HigherOrderOperator):
        return Effects(inputs, inputs if _body_writes(node, graph_module) else [])
    if node.target in PYTHON_WRITES:
        return Effects(first, first)
    if node.target in PYTHON_ALIASES:
        return Effects(first, [])
    if getattr(node.target, "__module__", None) in ("_operator", "math", builtins.__name__):
        return Effects([], [])
    name = torch_name(node)
    if name is None:
        return Effects(inputs, inputs)
    if "out" in node.kwargs:
        return Effects(_nodes(node.kwargs["out"]), _nodes(node.kwargs["out"]))
    if node.kwargs.get("inplace") or name.endswith("_"):
        return Effects(first, first)
    if node in UNDECLARED_ALIASES:
        return Effects(inputs, [])
    return Effects(first if _may_return_view(name) else [], [])


def written_storages(steps: Iterable[Node]) -> set[Any]:
    return storages_of(node for step in steps for node in effects_of(step).written)


def written_inputs(graph: Graph) -> list[int]:
    written = written_storages(steps_of(graph))
    return [i for i, node in enumerate(inputs_of(graph)) if written & storages_of([node])]


def _nodes(value: Any) -> list[Node]:
    return [leaf for leaf in _torch.pytree.tree_leaves(value) if isinstance(leaf, Node)]


def _operator_effects(node: Node) -> Effects:
    given, parameters = arguments(node), _torch.operators.schema(node.target).arguments
    annotated = [each for each in parameters if each.alias_info is not None]
    written = _nodes([given[each.name] for each in annotated if each.alias_info.is_write])
    # A user's composite operator is not held to its schema.
    is_composite = is_custom(node) and _torch.operators.is_composite(node.target)
    if is_composite or node in UNDECLARED_ALIASES:
        return Effects(node.all_input_nodes, written)
    return Effects(_nodes([given[each.name] for each in annotated]), written)


def _module_effects(module: torch.nn.Module, inputs: list[Node]) -> Effects:
    builtin = type(module).__module__.startswith("torch.nn.modules.")
    if not builtin or getattr(module, "inplace", False) or _torch.state.has_hooks(module):
        return Effects(inputs, inputs)
    aliasing = any(name in type(module).__name__ for name in ALIASING_MODULES)
    return Effects(inputs if aliasing else [], [])


def _body_writes(node: Node, graph_module: GraphModule) -> bool:
    if not (bodies := bodies_of(node, graph_module)):
        return "functional" not in str(node.target)
    return any(effects_of(n).written for body in bodies for n in body.graph.nodes)


@functools.cache
def _may_return_view(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, _torch.OpOverloadPacket):
        # Methods such as `numpy` hand out the storage; `torch.nn.functional` computes.
        return not hasattr(torch.nn.functional, name)
    overloads = (getattr(packet, overload) for overload in packet.overloads())
    return any(overload.is_view for overload in overloads)
