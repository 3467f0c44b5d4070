"""A convolution's weight gradient as a matrix product."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ... import _torch
from ...graph.builder import Builder, erase_unused
from ...graph.nodes import arguments, aten, calls_of, per_dimension
from ...graph.values import value_of
from ...passes.infra import Pass
from ..clipping import outer_sum


class UnfoldConvolutionGradients(Pass):
    """Write the weight gradient of `convolution_backward` as unfold and `bmm`.

    Under `vmap` that is one batched product, where the kernel would become a convolution with a
    group for each sample. It covers one to three dimensions, stride, dilation, groups and
    transposed convolutions. Other padding than zeros is an operator of its own by then.

    It declines for complex and for empty tensors.
    """

    stage = "joint"

    def rewrite(self, graph_module: GraphModule) -> bool:
        modified = False
        for node in calls_of(graph_module.graph, aten.convolution_backward.default):
            call = arguments(node)
            results = [user for user in node.users if user.target is operator.getitem]
            wanted = [user for user in results if user.args[1] == 1]
            if not (call["output_mask"][1] and wanted) or len(results) < len(node.users):
                continue
            image = value_of(call["input"])
            if image.is_complex() or not image.numel():
                self.remark(call["weight"], "the input is complex or empty", applied=False)
                continue
            self.remark(call["weight"], "the weight's gradient is a product of unfolded windows")
            build = Builder(node)
            gradient = _weight_gradient(build, call)
            for user in wanted:
                # A later view or kernel may count on the layout that was traced.
                layout = _torch.suggest_memory_format(value_of(user))
                copy = build.call(aten.clone.default, gradient, memory_format=layout)
                user.replace_all_uses_with(copy)
            mask = [call["output_mask"][0], False, call["output_mask"][2]]
            node.update_arg(len(node.args) - 1, mask)
            erase_unused(*results)
            modified = True
        return modified


def _weight_gradient(build: Builder, call: dict[str, Any]) -> Node:
    # The kernel slides over the input, or over the output if the convolution is transposed.
    centres, covered = call["grad_output"], call["input"]
    if call["transposed"]:
        centres, covered = covered, centres
    rows, columns, *kernel = value_of(call["weight"]).shape
    settings = [per_dimension(call, name) for name in ("stride", "padding", "dilation")]
    counts = list(value_of(centres).shape[2:])
    return build.call(
        outer_sum,
        build.call(by_position, centres, call["groups"]),
        build.call(windows, covered, call["groups"], counts, kernel, *settings),
        [rows, *kernel, columns],
        [0, len(kernel) + 1, *range(1, len(kernel) + 1)],
    )


def by_position(image: Tensor, groups: int) -> Tensor:
    """[batch, channels, *lengths] as [groups, positions, channels of a group]."""
    return image.movedim(1, -1).reshape(-1, groups, image.size(1) // groups).transpose(0, 1)


def windows(
    image: Tensor,
    groups: int,
    counts: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    """What the kernel covers at each position: [groups, positions, kernel times channels].

    The channels come last, as they do in Inductor's layout, so the copy moves whole runs.
    """
    edges = [edge for amount in reversed(padding) for edge in (amount, amount)]
    padded = torch.nn.functional.pad(image, edges) if any(edges) else image
    result = padded.movedim(1, -1).unflatten(-1, (groups, -1))
    settings = zip(counts, kernel, stride, dilation, strict=True)
    for dim, (count, width, step, gap) in enumerate(settings, 1):
        result = result.unfold(dim, gap * (width - 1) + 1, step).narrow(dim, 0, count)[..., ::gap]
    group = len(kernel) + 1  # It is now [batch, *counts, group, channel, *kernel].
    result = result.movedim(group + 1, -1).movedim(group, 0)
    return result.flatten(group + 1).flatten(1, group)
