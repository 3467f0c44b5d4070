"""What a value costs: in time to compute, as so many multiplications, and in bytes to save."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from ..config import constants_for
from ..graph.meta import WORK
from ..graph.nodes import torch_name
from ..graph.storage import is_view
from ..graph.values import (
    bytes_of,
    elements_of,
    example_sizes,
    is_symbolic,
    nbytes,
    tensor_nodes,
    tensor_of,
    tensors_in,
)
from .registry import ATTENTION_KERNELS, GATHERS, INDEX_RANGES, MULTIPLICATIONS

WIDTHS = (1, 2, 4, 8, 16, 32)


class Encoding(NamedTuple):
    """Each element plus `offset` is a whole number that fits in `bits` bits."""

    bits: int
    offset: int = 0


def work(node: Node) -> int:
    if node.op != "call_function" or node.target is operator.getitem or is_view(node):
        return 0
    if WORK in node.meta:
        return node.meta[WORK]
    tensors = tensors_in([node])
    per_byte = constants_for(tensors[0].device).multiplications_per_byte if tensors else 0
    return MULTIPLICATIONS(node) + per_byte * bytes_passed_over(node)


def time_of(graph_module: GraphModule) -> int:
    return sum(map(work, graph_module.graph.nodes))


class Growth:
    """How the time of some graphs follows their symbolic sizes. With none it stays as it is."""

    def __init__(self, *graph_modules: GraphModule) -> None:
        # Sizes, their product for the example, and the work that is in proportion to that.
        terms: dict[str, tuple[Sequence[Any], int, int]] = {}
        extents = {node: _extent(node) for each in graph_modules for node in each.graph.nodes}
        for node, sizes in extents.items() if any(extents.values()) else ():
            *_, so_far = terms.get(key := str(sizes), (0,))
            terms[key] = sizes, max(1, math.prod(example_sizes(sizes))), so_far + work(node)
        self._terms = list(terms.values())

    def scaled(self, time: int) -> int:
        """From the example's sizes to those that are being assumed."""
        total = sum(amount for _, _, amount in self._terms)
        grown = sum(amount * math.prod(example_sizes(s)) // n for s, n, amount in self._terms)
        return time * grown // total if total else time


def _extent(node: Node) -> list[Any]:
    """The symbolic sizes of its largest tensor that has any. Attention's has the keys' too."""
    shapes = (
        each.shape for each in tensors_in([node, *node.all_input_nodes]) if not each.is_nested
    )
    symbolic = (shape for shape in shapes if any(map(is_symbolic, shape)))
    largest = max(symbolic, key=lambda shape: math.prod(example_sizes(shape)), default=())
    keys = tensors_in(node.args)[2].shape[-2:-1] if node in ATTENTION_KERNELS else ()
    return [size for size in (*largest, *keys) if is_symbolic(size)]


def bytes_passed_over(node: Node) -> int:
    """The price of a cheap operator: its largest tensor."""
    operands = () if node in GATHERS else node.all_input_nodes
    return max(map(bytes_of, tensor_nodes([node, *operands])), default=0)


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
    count = INDEX_RANGES(node.all_input_nodes[0])
    if not (isinstance(count, int) and count):
        return None
    fitting = (bits for bits in WIDTHS if count <= min(2**bits, 2**31))
    bits = next(fitting, None)
    return Encoding(bits) if bits and bits < 8 * tensor.element_size() else None


def packed_bytes(node: Node) -> int:
    encoding = encoding_of(node)
    return elements_of(node) * encoding.bits // 8 if encoding else bytes_of(node)
