"""A graph as text, one line a node, made to be diffed."""

from collections.abc import Callable
from enum import Enum
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .meta import KEEP_STRIDES, NO_REUSE
from .nodes import value_of


def listing(graph_module: GraphModule, hide: Callable[[Node], bool] = lambda _: False) -> str:
    """A hidden node is left out, and its users read its first argument."""

    def shown(node: Node) -> Any:
        return node.args[0] if hide(node) else node

    lines = []
    for path, module in graph_module.named_modules():
        if isinstance(module, GraphModule):
            lines += [f"# {path}"] if path else []
            lines += [
                _line(node, shown) + _tags(node) for node in module.graph.nodes if not hide(node)
            ]
    return "\n".join(lines)


def operation_name(node: Node) -> str:
    if hasattr(node.target, "overloadpacket"):
        return str(node.target).removeprefix("aten.").removesuffix(".default")
    return str(getattr(node.target, "__name__", node.target))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _tags(node: Node) -> str:
    """Some passes change nothing but these instructions to the partitioner and to Inductor."""
    tags = [policy.name.lower()] if isinstance(policy := node.meta.get("recompute"), Enum) else []
    tags += ["keep_strides"] if KEEP_STRIDES in node.meta else []
    tags += ["no_reuse"] if NO_REUSE in node.meta else []
    return f"  # {', '.join(tags)}" if tags else ""


def _line(node: Node, shown: Callable[[Node], Any]) -> str:
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), shown)
    if node.op == "output":
        return f"return {args[0]}"
    value = value_of(node)
    head = node.name
    if isinstance(value, torch.Tensor) and not value.is_nested:
        head += f": {dtype_name(value.dtype)}{list(value.shape)}"
    if node.op == "placeholder":
        return f"input {head}"
    if node.op == "get_attr":
        return f"{head} = self.{node.target}"
    given = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    return f"{head} = {operation_name(node)}({', '.join(given)})"
