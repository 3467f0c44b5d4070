"""Taking back the zeros with which Inductor pads a matmul on a GPU. A tile aligns its own rows."""

from collections.abc import Collection
from typing import Any

from torch.fx import Node

from ...graph.builder import Builder, erase_unused
from ...graph.nodes import arguments, aten, data_users, reachable
from ...graph.storage import readers_of
from ...graph.values import are_equal, shape_of, tensor_nodes
from ...ops.linear import is_zero
from ...ops.registry import MATMUL_KERNELS


def remove_padding(nodes: Collection[Node]) -> dict[Node, Node]:
    """From the matmuls among `nodes` and their readers. Returns what stands for each."""
    readers = (reader for node in nodes for reader in readers_of(node))
    padded = (user for reader in readers for user in (reader, *reader.users))
    matmuls = sorted({node for node in (*nodes, *padded) if node in MATMUL_KERNELS})
    return {node: new for node in matmuls if (new := _without_padding(node))}


def _without_padding(node: Node) -> Node | None:
    *bias, left, right = tensor_nodes(node.args)
    (left, inner, rows), (right, columns, also_inner) = _padded(left), _padded(right)
    if inner != also_inner or not (inner or rows or columns):
        return None
    result, rank = node, len(shape_of(node))
    for dim, extra in ((rank - 2, rows), (rank - 1, columns)):
        if extra:
            result, *others = data_users(result)
            if (
                others
                or result.target is not aten.slice.Tensor
                or result.args[1:] != (dim, 0, -extra)
            ):
                return None
    # It pads a bias by joining zeros to it.
    unpadded = [reachable([n], _joined)[-1] for n in bias] if rows or columns else bias
    sizes = shape_of(left)[-2], shape_of(right)[-1]
    pairs = (pair for n in unpadded for pair in zip(shape_of(n)[::-1], sizes[::-1], strict=False))
    if not all(are_equal(own, 1) or are_equal(own, size) for own, size in pairs):
        return None  # The padding is the user's own.
    new = Builder(node).call(node.target, *unpadded, left, right, **node.kwargs)
    result.replace_all_uses_with(new)
    erase_unused(result)
    return new


def _padded(node: Node) -> tuple[Node, int, int]:
    """The operand before it was padded, and the zeros after its last two dimensions."""
    if node.target is aten.constant_pad_nd.default and arguments(node)["value"] == 0:
        pad: list[Any] = [*arguments(node)["pad"], 0, 0]
        first, columns, second, rows, *others = pad
        if not any((first, second, *others)) and all(
            isinstance(n, int) and n >= 0 for n in (columns, rows)
        ):
            return node.all_input_nodes[0], columns, rows
    return node, 0, 0


def _joined(node: Node) -> list[Node]:
    parts = arguments(node)["tensors"] if node.target is aten.cat.default else []
    return parts[:1] if len(parts) == 2 and is_zero(parts[1]) else []
