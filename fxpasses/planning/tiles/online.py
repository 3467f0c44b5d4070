"""Recognising the sum of a softmax or a log-sum-exp, which one sweep can take with its maximum."""

import math
from typing import NamedTuple

import torch
from torch.fx import Node

from ...graph.nodes import arguments, aten
from ...graph.values import are_equal, has_shape, shape_of, tensor_nodes, value_of
from ...ops.axes.rules import dimensions_of
from ...ops.linear import is_zero
from ...ops.registry import op_name


class OnlineSum(NamedTuple):
    """It adds up `exp(scale * (scores - maximum))`, and is rescaled whenever the maximum rises."""

    maximum: Node
    chain: list[Node]  # From the difference to the exponential.
    factors: list[Node]  # The tensors and sizes that make the scale.


def online_sum(node: Node) -> OnlineSum | None:
    chain, factors = node.all_input_nodes[:1], list[Node]()
    if node.target is not aten.sum.dim_IntList or chain[0].target is not aten.exp.default:
        return None
    dims, rank = dimensions_of(node), len(shape_of(chain[0]))
    chain.insert(0, chain[0].all_input_nodes[0])
    while chain[0].target in (aten.mul.Tensor, aten.div.Tensor):
        scaled, *others = chain[0].all_input_nodes
        chain.insert(0, scaled)
        factors += others
    if chain[0].target is not aten.sub.Tensor or len(chain[0].all_input_nodes) < 2:
        return None
    scores, maximum = chain[0].all_input_nodes[0], _unguarded(chain[0].all_input_nodes[1])
    if maximum.target is not aten.amax.default or maximum.args[0] is not scores:
        return None
    shapes = ([*[1] * rank, *shape_of(n)][-rank:] for n in tensor_nodes(factors))
    is_even = all(are_equal(shape[dim], 1) for shape in shapes for dim in dims)
    is_along = dimensions_of(maximum) == dims and arguments(maximum)["keepdim"]
    dtypes = {value_of(each).dtype for each in (node, scores, *chain)}
    is_exact = dtypes in ({torch.float32}, {torch.float64}) and not chain[0].kwargs
    is_plain = is_even and is_along and is_exact and has_shape(scores, shape_of(chain[-1]))
    return OnlineSum(maximum, chain, factors) if is_plain else None


def _unguarded(node: Node) -> Node:
    """A log-sum-exp subtracts 0 in place of a maximum that is infinite."""
    if node.target is not aten.where.self or len(node.all_input_nodes) < 3:
        return node
    test, zero, maximum = node.all_input_nodes
    if op_name(test) != "eq" or test.args[1] != math.inf or not is_zero(zero):
        return node
    size = test.all_input_nodes[0]
    return maximum if op_name(size) == "abs" and size.args[0] is maximum else node
