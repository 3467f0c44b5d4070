"""A frozen convolution's input gradient, without a tensor of the input's size."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ..graph.builder import Builder, erase_unused
from ..graph.nodes import arguments, aten, calls_of, per_dimension
from ..graph.storage import view_root
from ..graph.values import has_shape, nbytes, value_of
from .infra import Pass


class TransposeFrozenConvolutions(Pass):
    """Write `convolution_backward` as the opposite convolution when the weight is frozen.

    The kernel takes the input only to learn its shape, so even a stand-in costs that much
    memory at the peak. The gradient of a bias becomes a sum. A factor for each channel, as a
    frozen batch norm leaves, moves from the gradient to the weight if that is smaller.

    It declines when the input's shape does not follow from constants: a stride above 1 on a
    symbolic length, or an output padding as large as the stride. It also declines for an empty
    tensor. `PruneSavedInputs` then puts a stand-in there.
    """

    stage = "joint"

    def rewrite(self, graph_module: GraphModule) -> bool:
        modified = False
        for node in calls_of(graph_module.graph, aten.convolution_backward.default):
            call = arguments(node)
            only_unpacked = all(user.target is operator.getitem for user in node.users)
            if call["output_mask"][1] or not only_unpacked or value_of(call["input"]) is None:
                continue
            padding = _output_padding(call)
            if padding is None:
                self.remark(node, "the input's shape does not follow from constants", applied=False)
                continue
            reason = "the weight is frozen, so the gradient is a convolution that needs no input"
            self.remark(node, reason, about=view_root(call["input"]))
            _replace(node, call, padding)
            modified = True
        return modified


def _output_padding(call: dict[str, Any]) -> list[int] | None:
    """What gives the opposite convolution the input's shape."""
    shape, kernel = value_of(call["input"]).shape, value_of(call["weight"]).shape
    names = ("stride", "padding", "dilation", "output_padding")
    settings = [per_dimension(call, name) for name in names]
    constants = [*kernel, *(value for values in settings for value in values)]
    lengths = (*shape, *value_of(call["grad_output"]).shape)
    is_empty = any(isinstance(length, int) and length == 0 for length in lengths)
    if is_empty or not all(isinstance(value, int) for value in constants):
        return None
    result = []
    dims = zip(shape[2:], kernel[2:], *settings, strict=True)
    for length, width, stride, padding, dilation, extra in dims:
        if call["transposed"] and extra >= stride:
            return None
        if call["transposed"] or stride == 1:
            result.append(0)
        elif isinstance(length, int):
            result.append((length + 2 * padding - dilation * (width - 1) - 1) % stride)
        else:
            return None
    return result


def _with_scale_on_weight(call: dict[str, Any], build: Builder) -> tuple[Node, Node]:
    """The gradient and the weight, with a factor for each channel moved onto the smaller one."""
    gradient, weight = call["grad_output"], call["weight"]
    value, kernel = value_of(gradient), value_of(weight)
    may_move = (
        gradient.target is aten.mul.Tensor
        and len(gradient.users) == 1
        and not (call["transposed"] or call["output_mask"][2])
        and value.dtype in (torch.float32, torch.float64)
        and nbytes(kernel) < nbytes(value)
    )
    if may_move:
        per_channel = (1, kernel.size(0), *[1] * (value.ndim - 2))
        fits = all(map(has_shape, gradient.args, (value.shape, per_channel)))
        if fits and all(value_of(operand).dtype == value.dtype for operand in gradient.args):
            by_row = build.permute(gradient.args[1], [1, 0, *range(2, value.ndim)])
            return gradient.args[0], build.call(aten.mul.Tensor, weight, by_row)
    return gradient, weight


def _replace(node: Node, call: dict[str, Any], output_padding: list[int]) -> None:
    build, gradient = Builder(node), call["grad_output"]
    for user in list(node.users):
        if user.users and user.args[1] == 0:
            settings = [per_dimension(call, name) for name in ("stride", "padding", "dilation")]
            result = build.call(
                aten.convolution.default,
                *(*_with_scale_on_weight(call, build), None, *settings),
                *(not call["transposed"], output_padding, call["groups"]),
            )
            user.replace_all_uses_with(result)
        elif user.users and user.args[1] == 2:
            others = [0, *range(2, value_of(gradient).ndim)]
            user.replace_all_uses_with(build.call(aten.sum.dim_IntList, gradient, others))
    erase_unused(*node.users)
