"""Telling a head from other matmuls."""

from collections.abc import Collection

import torch
from torch.fx import Node

from ...graph.nodes import data_users, example_sizes, nbytes, value_of
from ...graph.rows import are_equal
from ...graph.storage import tensors_in
from ...memory.costs import MATMULS, multiplications, packet_of
from ...memory.device import constants_for

aten = torch.ops.aten

PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default}
# A head's result is at least this many times as wide as its input.
LEAST_WIDENING = 2
BEYOND_AN_MLP = 5  # Where it cannot be seen what reads the result.
# A tensor is wide unless it has this many times fewer elements than the logits.
NARROWING = 4


def widens(hidden: torch.Tensor, logits: torch.Tensor, by: int = LEAST_WIDENING) -> bool:
    width, classes = example_sizes([hidden.size(-1), logits.size(-1)])
    is_large = nbytes(logits) > constants_for(logits.device).smallest_logits_bytes
    return is_large and classes >= by * width and logits.is_floating_point()


def elements_of(node: Node) -> int:
    return max((nbytes(t) // t.element_size() for t in tensors_in([node])), default=0)


def has_one_weight(product: Node) -> bool:
    """A `bmm` has if `einsum` has made it, or `linear` of a slice."""
    (right,) = tensors_in(product.args[-1:])
    return right.ndim == 2 or are_equal(right.size(0), 1) or are_equal(right.stride(0), 0)


def find_heads(forward: Collection[Node]) -> list[Node]:
    """The matmuls with a wide result that no other matmul reads, as one does inside an MLP."""
    products = (n for n in forward if n.target in PRODUCTS)
    wide = [n for n in products if widens(value_of(n.args[-2]), value_of(n)) and has_one_weight(n)]
    return sorted(node for node in wide if not _feeds_matmul(node, forward))


def wide_from(head: Node, among: Collection[Node]) -> list[Node]:
    """`head`, and the wide tensors that come of it."""
    found, least = [head], elements_of(head) / NARROWING
    for node in found:
        later = [n for n in data_users(node) if n in among and n not in found]
        found += [n for n in later if elements_of(n) > least and not _is_costly(n)]
    return found


def _feeds_matmul(head: Node, forward: Collection[Node]) -> bool:
    readers = [n for node in wide_from(head, forward) for n in data_users(node) if n in forward]
    # A custom kernel may be attention, or a loss.
    may_hide_one = not widens(value_of(head.args[-2]), value_of(head), BEYOND_AN_MLP)
    return any(_is_costly(node) or (may_hide_one and _is_opaque(node)) for node in readers)


def _is_opaque(node: Node) -> bool:
    return getattr(node.target, "namespace", "aten") not in ("aten", "prims")


def _is_costly(node: Node) -> bool:
    return packet_of(node) in MATMULS or multiplications(node) > 0
