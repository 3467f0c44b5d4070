"""Keeping a dropout in the kind of kernel that it has in the whole graph, across a cut.

From torch 2.13 a seed gives other numbers in a flat Triton kernel than in a reduction. Inductor
fuses a residual's dropout into the norm that follows, and a cut often falls between the two.
"""

from collections.abc import Callable, Container, Iterable

from torch.fx import Node

from .nodes import tensor_of, torch_name, value_of
from .rows import has_shape

# Results of these have their operand's shape, but come from a kernel of their own.
PRODUCTS = {"linear", "matmul", "mm", "addmm", "bmm", "conv1d", "conv2d", "conv3d", "einsum"}
PRODUCTS |= {"scaled_dot_product_attention"}
NORMS = {"layer_norm", "rms_norm", "softmax", "log_softmax", "normalize"}


def is_drawn_in_a_later_reduction(node: Node, segment: Container[Node]) -> bool:
    """For a tensor that leaves `segment`."""
    if value_of(node).is_cpu or not value_of(node).ndim:
        return False
    before = _in_one_kernel(node, lambda each: [n for n in each.all_input_nodes if n in segment])
    after = _in_one_kernel(node, lambda each: each.users)
    readers = (user for each in after for user in each.users if user not in segment)
    return any(map(_drops, before)) and any(map(_reduces_rows, readers))


def _in_one_kernel(start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> list[Node]:
    found = [start] if _is_elementwise(start) else []
    for node in found:
        alike = (n for n in neighbours(node) if has_shape(n, value_of(start).shape))
        found += [n for n in alike if n not in found and _is_elementwise(n)]
    return found


def _is_elementwise(node: Node) -> bool:
    return torch_name(node) not in PRODUCTS | NORMS


def _drops(node: Node) -> bool:
    settings = (*node.args[1:3], node.kwargs.get("p", 1), node.kwargs.get("training", True))
    return torch_name(node) == "dropout" and all(settings)


def _reduces_rows(node: Node) -> bool:
    if torch_name(node) in ("mean", "sum", "var", "norm") and tensor_of(node) is not None:
        return (node.args[1] if node.args[1:] else node.kwargs.get("dim")) in (-1, [-1], (-1,))
    return torch_name(node) in NORMS
