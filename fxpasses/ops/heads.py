"""Telling a head, whose result is too wide to hold, from other matmuls."""

from collections.abc import Collection
from typing import NamedTuple

from torch.fx import Node

from .. import _torch, config
from ..config import constants_for
from ..graph.nodes import data_users, reachable
from ..graph.values import are_equal, elements_of, example_sizes, nbytes, tensor_nodes, value_of
from .registry import CONVOLUTIONS, MATMUL_KERNELS, MATMULS, PRODUCTS, is_custom


class Head(NamedTuple):
    """In Dynamo's graph or in ATen."""

    node: Node
    wide: list[Node]  # Itself, and the wide tensors that come of it.
    readers: list[Node]  # What ends those: a reduction, as a rule.


def factors_of(node: Node) -> list[Node]:
    """The two operands that a matmul or a convolution multiplies, which leaves out a bias."""
    given = node.args[-2:] if node in MATMUL_KERNELS else (*node.args, *node.kwargs.values())[:2]
    return tensor_nodes(given) if node in MATMULS or node in CONVOLUTIONS else []


def widens(node: Node, by: int = config.LEAST_WIDENING) -> bool:
    """Whether it multiplies many rows by one weight, into a large result `by` times as wide."""
    factors, result = factors_of(node), value_of(node)
    is_product = node in MATMULS and len(tensor_nodes([node, *factors])) == 3
    if not is_product or value_of(factors[1]).ndim < 2:
        return False
    width, classes = example_sizes([value_of(factors[0]).size(-1), result.size(-1)])
    is_large = nbytes(result) > constants_for(result.device).smallest_tiled_bytes
    is_large |= any(map(_torch.sizes.may_grow, result.shape[:-1]))
    is_wide = is_large and classes >= by * width
    return is_wide and result.is_floating_point() and has_one_weight(node)


def has_one_weight(product: Node) -> bool:
    """A `bmm` has if `einsum` has made it, or `linear` of a slice."""
    right = value_of(factors_of(product)[1])
    return right.ndim == 2 or are_equal(right.size(0), 1) or are_equal(right.stride(0), 0)


def find_heads(among: Collection[Node]) -> list[Head]:
    """The widening matmuls whose result no other product reads, as one does inside an MLP."""
    heads = (_followed(node, among) for node in sorted(filter(widens, among)))
    return [head for head in heads if not _feeds_product(head)]


def _followed(start: Node, among: Collection[Node]) -> Head:
    least = elements_of(start) / config.NARROWING

    def is_wide(node: Node) -> bool:
        return node in among and elements_of(node) > least and node not in PRODUCTS

    wide = reachable([start], lambda node: filter(is_wide, data_users(node)))
    users = (user for node in wide for user in data_users(node))
    return Head(start, wide, [user for user in users if user in among and not is_wide(user)])


def _feeds_product(head: Head) -> bool:
    # A custom kernel may be attention, or a loss.
    hides_one = any(map(is_custom, head.wide + head.readers))
    is_mlps = hides_one and not widens(head.node, config.BEYOND_AN_MLP)
    return is_mlps or any(node in PRODUCTS for node in head.readers)
