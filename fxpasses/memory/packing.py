"""How few bits a tensor's elements need, judging by the operator that made it."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..graph.nodes import arguments, nbytes, tensor_of, torch_name, value_of
from .device import constants_for

aten = torch.ops.aten

WIDTHS = (1, 2, 4, 8, 16, 32)


class Encoding(NamedTuple):
    """Each element plus `offset` is a whole number that fits in `bits` bits."""

    bits: int
    offset: int = 0


def _window(call: dict[str, Any]) -> list[Any]:
    return list(call["kernel_size"])


def _last(count: int) -> Callable[[dict[str, Any]], list[Any]]:
    return lambda call: list(value_of(call["self"]).shape[-count:])


def _along_dim(call: dict[str, Any]) -> list[Any]:
    shape = value_of(call["self"]).shape
    return [shape[call["dim"]]] if shape else []


# For operators whose second result is an index: the lengths whose product bounds it.
INDEX_RANGES: dict[str, Callable[[dict[str, Any]], list[Any]]] = {
    "prims._low_memory_max_pool_with_offsets.default": _window,
    "aten.max_pool2d_with_indices.default": _last(2),
    "aten.max_pool3d_with_indices.default": _last(3),
    "aten.adaptive_max_pool2d.default": _last(2),
    "aten.adaptive_max_pool3d.default": _last(3),
    "aten.fractional_max_pool2d.default": _last(2),
    "aten.fractional_max_pool3d.default": _last(3),
    "aten.max.dim": _along_dim,
    "aten.min.dim": _along_dim,
    "aten.median.dim": _along_dim,
    "aten.kthvalue.default": _along_dim,
    "aten.topk.default": _along_dim,
    "aten.sort.default": _along_dim,
    "aten.sort.stable": _along_dim,
    "aten.cummax.default": _along_dim,
    "aten.cummin.default": _along_dim,
}


def encoding_of(node: Node) -> Encoding | None:
    """The narrowest encoding that loses nothing, if it is worth having."""
    tensor = tensor_of(node)
    if tensor is None or node.op != "call_function":
        return None
    if nbytes(tensor) < constants_for(tensor.device).smallest_packed_bytes:
        return None
    if tensor.dtype == torch.bool:
        return Encoding(1)
    if torch_name(node) in ("sign", "sgn") and tensor.is_floating_point():
        return Encoding(2, offset=1)
    if node.target is not operator.getitem or node.args[1] != 1:
        return None
    maker = node.all_input_nodes[0]
    lengths_of = INDEX_RANGES.get(str(maker.target))
    lengths: list[Any] = lengths_of(arguments(maker)) if lengths_of else [None]
    if not all(isinstance(length, int) for length in lengths):
        return None
    fitting = (bits for bits in WIDTHS if math.prod(lengths) <= min(2**bits, 2**31))
    bits = next(fitting, None)
    return Encoding(bits) if bits and bits < 8 * tensor.element_size() else None


def packed_bytes(node: Node) -> int:
    tensor, encoding = value_of(node), encoding_of(node)
    return (
        nbytes(tensor) * encoding.bits // (8 * tensor.element_size())
        if encoding
        else nbytes(tensor)
    )
