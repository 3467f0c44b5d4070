"""Recognising a view in each of its spellings."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .nodes import is_operator, reads_only_metadata, tensor_of, torch_name, value_of
from .strides import forbids_complex_view, forbids_view


class ViewCall(NamedTuple):
    node: Node
    base: Node
    shape: Any  # A list of lengths, or one node that holds them. None with `like`.
    like: Node | None = None  # The second operand of `view_as`.

    def example_shape(self) -> Sequence[Any] | None:
        if self.like is not None:
            other = tensor_of(self.like)
            return None if other is None else other.shape
        shape = torch.fx.map_arg(self.shape, value_of)
        known = isinstance(shape, Sequence) and all(length is not None for length in shape)
        return shape if known else None


def as_view_call(node: Node, also: Collection[str] = ()) -> ViewCall | None:
    """`node` as a view to another shape. A call that may be `view(dtype)` is not one."""
    name = torch_name(node)
    if name not in ("view", "view_as", *also) or not node.args:
        return None
    base, *rest = (*node.args, *node.kwargs.values())
    if not isinstance(base, Node) or not rest:
        return None
    first = rest[0]
    if name == "view_as":
        return ViewCall(node, base, None, first) if isinstance(first, Node) else None
    if len(rest) > 1 or isinstance(first, int):
        return ViewCall(node, base, rest)
    if isinstance(first, Sequence):
        return ViewCall(node, base, list(first))
    if not isinstance(first, Node) or "dtype" in node.kwargs:
        return None
    if _is_one_length(first):
        return ViewCall(node, base, [first])
    is_shape = name != "view" or is_operator(node) or "size" in node.kwargs or _is_shape(first)
    return ViewCall(node, base, first) if is_shape else None


def _is_one_length(node: Node) -> bool:
    name = torch_name(node)
    asks_one = name == "numel" or (name == "size" and len(node.args) + len(node.kwargs) == 2)
    return asks_one or isinstance(value_of(node), int | torch.SymInt)


def _is_shape(node: Node) -> bool:
    """Whether an untyped node surely holds a sequence of lengths."""
    if isinstance(value_of(node), Sequence):
        return True
    if node.target is getattr:
        return node.args[1] == "shape"
    if getattr(node.target, "__name__", None) == "getitem":
        return isinstance(node.args[1], slice)
    if getattr(node.target, "__name__", None) == "add":
        return any(
            isinstance(a, Sequence) or (isinstance(a, Node) and _is_shape(a)) for a in node.args
        )
    return reads_only_metadata(node) and torch_name(node) == "size"


def is_forbidden(node: Node) -> bool:
    """Whether `node` is a view that its operand's example strides do not allow."""
    base = tensor_of(node.args[0]) if node.args else None
    if base is None:
        return False
    if torch_name(node) == "view_as_complex":
        return forbids_complex_view(base)
    view = as_view_call(node, also=("_unsafe_view",))
    shape = view and view.example_shape()
    return shape is not None and forbids_view(base, shape)
