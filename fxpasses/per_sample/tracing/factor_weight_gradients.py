"""Keep a weight's gradient as its factors, where they are smaller than it is."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ...graph.builder import Builder
from ...graph.describe import operation_name
from ...graph.meta import KEEP_FACTORS
from ...graph.nodes import arguments, aten, in_postorder, outputs, torch_name
from ...graph.values import tensor_of, value_of
from ...passes.infra import Pass, context_of
from ..clipping import outer_sum, row_sum

SAME_VALUES = {aten.clone.default, aten.detach.default, aten.alias.default}


class Product(NamedTuple):
    """A sum of `outer_sum`s with one shape and order, and of `row_sum`s."""

    lefts: list[Node]
    rights: list[Node]
    shape: list[int]
    order: list[int]
    rows: list[tuple[Node, Node]]


class FactorWeightGradients(Pass):
    """Write each returned gradient that is a sum of products as one `outer_sum` or `row_sum`.

    Its norm then follows from the factors, and a batch's clipped sum is one product.

    1. A matmul's gradient, and an unfolded convolution's, is a product of two factors.
    2. An embedding's gradient is a list of rows.
    3. The uses of a weight join into one pair of factors, so the norm is that of their sum.

    It declines when the gradient is smaller than its factors, and when it goes through any other
    operator, as a parametrized weight's does. Such a gradient is computed for each sample.
    """

    stage = "joint"

    def rewrite(self, graph_module: GraphModule) -> bool:
        context = context_of(graph_module)
        graph = graph_module.graph
        results, modified = outputs(graph), False
        for i in range(context.num_forward_outputs or 0, len(results)):
            node, value = results[i], tensor_of(results[i])
            if value is None or value.ndim < 2:
                continue
            build = Builder(graph.output_node(), origin=node)
            product = _as_product(node, build)
            if isinstance(product, Node):
                reason = f"computed for each sample: {operation_name(product)} has no factors"
                self.remark(node, reason, applied=False)
                continue
            factored = _joined(product, build)
            size = sum(value_of(factor).numel() for factor in factored.all_input_nodes)
            if size >= value.numel():
                reason = "computed for each sample: it is smaller than its factors"
                self.remark(node, reason, applied=False)
                continue
            self.remark(node, "kept as factors: no sample's gradient is ever computed")
            factored.meta[KEEP_FACTORS] = True
            results[i], modified = factored, True
        if modified:
            graph.output_node().args = (tuple(results),)
        return graph.eliminate_dead_code() or modified


def _as_product(root: Node, build: Builder) -> Product | Node:
    """`root` as a product, or else the node that is none."""
    found: dict[Node, Product] = {}
    for node in in_postorder([root], _terms):  # A long recurrence has a long chain of sums.
        terms = [found[operand] for operand in _terms(node)]
        product = _combined(node, terms) if terms else _leaf(node, build)
        if product is None:
            return node
        found[node] = product
    return found[root]


def _terms(node: Node) -> list[Node]:
    """The operands that `node` sums or rearranges, if that is all it does."""
    if node.target is aten.add.Tensor and node.kwargs.get("alpha", 1) == 1:
        terms = [operand for operand in node.args if isinstance(operand, Node)]
        shapes = [value_of(term).shape for term in terms]
        return terms if shapes == [value_of(node).shape] * 2 else []
    rearranges = torch_name(node) in ("t", "transpose", "permute", "squeeze", "unsqueeze")
    rearranges |= node.target in (aten.view.default, aten._unsafe_view.default)
    is_cast = node.target is aten._to_copy.default and "device" not in node.kwargs
    return node.all_input_nodes[:1] if rearranges or is_cast or node.target in SAME_VALUES else []


def _leaf(node: Node, build: Builder) -> Product | None:
    value = tensor_of(node)
    if value is None or not value.is_floating_point():
        return None
    shape, order = list(value.shape), list(range(value.ndim))
    if node.target is outer_sum:
        left, right, shape, order = node.args  # type: ignore[assignment]
        return Product([left], [right], shape, order, [])  # type: ignore[list-item]
    if node.target in (aten.mm.default, aten.bmm.default):
        left, right = node.args
        if node.target is aten.mm.default:
            left, right = (build.call(aten.unsqueeze.default, n, 0) for n in node.args)
        return Product([build.call(aten.transpose.int, left, 1, 2)], [right], shape, order, [])  # type: ignore[list-item]
    if node.target is aten.embedding_dense_backward.default:
        call = arguments(node)
        if not call["scale_grad_by_freq"]:
            indices = build.call(aten.reshape.default, call["indices"], [-1])
            values = build.call(_rows, call["grad_output"], indices, call["padding_idx"])
            return Product([], [], shape, order, [(indices, values)])
    return None


def _rows(gradient: Tensor, indices: Tensor, padding_index: int) -> Tensor:
    rows = gradient.reshape(-1, gradient.size(-1))
    return rows if padding_index < 0 else rows.masked_fill((indices == padding_index)[:, None], 0)


def _combined(node: Node, terms: list[Product]) -> Product | None:
    first, shape = terms[0], list(value_of(node).shape)
    if len(terms) == 2:
        second = terms[1]
        if (first.shape, first.order, _grid(first)) != (second.shape, second.order, _grid(second)):
            return None
        lefts, rights = first.lefts + second.lefts, first.rights + second.rights
        return Product(lefts, rights, first.shape, first.order, first.rows + second.rows)
    permutation = _permutation(node)
    is_matrix = first.order == [0, 1] and _grid(first) == (1, *first.shape)
    if permutation == [1, 0] and is_matrix and not first.rows:
        return Product(first.rights, first.lefts, shape, first.order, [])
    if permutation is not None:
        order = [first.order[dim] for dim in permutation]
        return None if first.rows else first._replace(order=order)
    if shape == [first.shape[dim] for dim in first.order]:
        return first
    if first.rows or first.order != sorted(first.order):
        return None
    return first._replace(shape=shape, order=list(range(len(shape))))


def _grid(product: Product) -> tuple[int, ...]:
    """The groups, and the rows and columns of each."""
    if not product.lefts:
        return (1, *product.shape)
    left, right = value_of(product.lefts[0]), value_of(product.rights[0])
    return left.size(0), left.size(2), right.size(2)


def _permutation(node: Node) -> list[int] | None:
    name, order = torch_name(node), list(range(value_of(node).ndim))
    if name == "permute":
        return [order[dim] for dim in arguments(node)["dims"]]
    if name == "transpose" and order:
        call = arguments(node)
        order[call["dim0"]], order[call["dim1"]] = order[call["dim1"]], order[call["dim0"]]
        return order
    return order[::-1] if name == "t" else None


def _joined(product: Product, build: Builder) -> Node:
    dtype = value_of(build.origin).dtype

    def cat(nodes: list[Node], dim: int, dtype: torch.dtype = dtype) -> Node:
        parts = [build.call(aten.to.dtype, node, dtype) for node in nodes]
        return parts[0] if len(parts) == 1 else build.call(aten.cat.default, parts, dim)

    lefts, rights = product.lefts, product.rights
    if product.rows:
        indices = cat([indices for indices, _ in product.rows], 0, torch.int64)
        values = cat([values for _, values in product.rows], 0)
        if not lefts:
            return build.call(row_sum, indices, values, product.shape[0])
        lefts = [*lefts, build.call(_one_hot, indices, product.shape[0])]
        rights = [*rights, build.call(aten.unsqueeze.default, values, 0)]
    return build.call(outer_sum, cat(lefts, 1), cat(rights, 1), product.shape, product.order)


def _one_hot(indices: Tensor, count: int) -> Tensor:
    return indices[None, :, None] == torch.arange(count, device=indices.device)
