"""The operators of a mixture of experts, in forms that run along the rows in their sorted order."""

import torch
from torch.fx import Node, map_arg

from ....graph.builder import Builder
from ....graph.nodes import arguments, aten, in_postorder, maker_of
from ....graph.storage import view_root
from ....graph.values import are_equal, has_shape, shape_of, tensor_nodes, value_of
from ....ops.registry import POINTWISE, RANDOM, RESHAPES, is_custom, op_name
from ....ops.rounding import is_sensitive
from ....runtime.tiles.products import grouped_mm
from ..resize import laid_out_as


def grouped_gradient(build: Builder, node: Node) -> Node:
    """The rows' gradient goes along the rows and the weight's is a sum, so each gets a call."""
    rows, weight, ends, gradient = maker_of(node).args
    assert isinstance(rows, Node) and isinstance(weight, Node)
    is_weights = node.args[1] == 1
    factors = (
        (build.permute(rows, [1, 0]), gradient)
        if is_weights
        else (gradient, build.permute(weight, [0, 2, 1]))
    )
    return laid_out_as(build, build.call(grouped_mm(), *factors, ends), node)


def unsorted_by_gather(build: Builder, node: Node) -> Node | None:
    """Rows that fill an empty tensor are gathered instead, which what reads them can fuse.

    Where the indices are no permutation, either way leaves some rows undefined.
    """
    call = arguments(node)
    (order, *others), rows = call["indices"], call["values"]
    is_filled = op_name(view_root(call["self"])).startswith("empty") and not call["accumulate"]
    if (
        others
        or order is None
        or not (
            is_filled and has_shape(rows, shape_of(node)) and has_shape(order, shape_of(node)[:1])
        )
    ):
        return None
    if value_of(order).dtype != torch.int64 or len(shape_of(node)) < 2:
        return None
    (count,) = build.lengths(shape_of(order))
    places = build.full([count], 0, torch.int64), [order], build.iota(count)
    inverse = build.call(aten.index_put.default, *places)
    return laid_out_as(build, build.call(aten.index.Tensor, rows, [inverse]), node)


def gathered_before_product(build: Builder, node: Node) -> Node | None:
    """`(gradients[:, None] * weights[..., None]).flatten(0, 1)[order]`, with no such product."""
    flat, (order, *others) = node.all_input_nodes[0], arguments(node)["indices"]
    if (
        others
        or flat not in RESHAPES
        or value_of(order).dtype != torch.int64
        or value_of(order).ndim != 1
    ):
        return None
    product = flat.all_input_nodes[0]
    if len(shape := shape_of(product)) != 3 or not has_shape(flat, [shape[0] * shape[1], shape[2]]):
        return None

    def operands(step: Node) -> list[Node]:
        is_pointwise = step in POINTWISE and not is_custom(step) and step not in RANDOM
        is_inside = (is_pointwise or op_name(step) == "expand") and has_shape(step, shape)
        return tensor_nodes(step.all_input_nodes) if is_inside and not is_sensitive(step) else []

    steps = in_postorder([product], operands)
    leaves = [step for step in steps if not operands(step)]
    if any(has_shape(leaf, shape) or len(shape_of(leaf)) not in (0, 3) for leaf in leaves):
        return None
    (chosen,) = build.lengths(shape[1:2])
    places = [
        build.call(aten.div.Tensor_mode, order, chosen, rounding_mode="floor"),
        build.call(aten.remainder.Scalar, order, chosen),
    ]
    made: dict[Node, Node] = {}
    for step in steps:
        if step in leaves and not shape_of(step):
            made[step] = step
        elif step in leaves:
            pairs = zip(places, shape_of(step), strict=False)
            own = [
                build.call(aten.mul.Tensor, n, 0) if are_equal(size, 1) else n for n, size in pairs
            ]
            made[step] = build.call(aten.index.Tensor, step, own)
        elif op_name(step) == "expand":
            made[step] = build.call(
                step.target, made[operands(step)[0]], build.lengths(shape_of(node))
            )
        else:
            args, kwargs = map_arg((step.args, step.kwargs), lambda n: made.get(n, n))
            made[step] = build.call(step.target, *args, **kwargs)
    return laid_out_as(build, made[product], node)
