"""What library kernels take beyond the model's scratch, given their operands' real strides."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node, map_arg

from ..graph.nodes import arguments, example_sizes, nbytes, value_of
from ..graph.strides import is_dense_in
from .chunking import aligned
from .costs import packet_of

Call = Mapping[str, Any]  # An operator's arguments by name, and its "result".

# Above this width of a head, efficient attention sums its results in float32 buffers too.
WIDEST_IN_REGISTERS = 128


def _of_convolution(call: Call) -> int:
    """A kernel copies each image that is not laid out as it wants: channels-last, or in blocks."""

    def is_channels_last(image: torch.Tensor) -> bool:
        return image.ndim > 3 and is_dense_in(image, [0, *range(2, image.ndim), 1])

    source, weight = call["input"], call["weight"]
    images = [image for image in (source, call.get("grad_output")) if image is not None]
    is_ambiguous = is_dense_in(weight, range(weight.ndim))
    if is_channels_last(source) or (is_channels_last(weight) and not is_ambiguous):
        return sum(nbytes(image) for image in images if not is_channels_last(image))
    result = call["result"][0] if len(images) > 1 else call["result"]
    return sum(map(nbytes, images if result is None else [*images, result]))


def _of_attention_backward(call: Call, *, width_step: int) -> int:
    """Its sums are padded to whole tiles, and each query head gets its own keys' gradient."""
    batch, heads, length, width = example_sizes(call["query"].shape)
    padded = batch * heads * aligned(length, 128) * (aligned(width, width_step) + 2)
    total = 4 * (padded - batch * heads * length * width)
    group = heads // example_sizes(call["key"].shape)[1]
    total += group * (nbytes(call["key"]) + nbytes(call["value"])) if group > 1 else 0
    given = call.get("grad_out", call.get("grad_out_")), call["out"]
    return total + sum(nbytes(tensor) for tensor in given if not is_dense_in(tensor, [0, 2, 1, 3]))


def _of_wide_heads(call: Call, *names: str) -> int:
    is_wide = example_sizes(call["value"].shape)[-1] > WIDEST_IN_REGISTERS
    return 2 * sum(nbytes(call[n]) for n in names if is_wide and call[n].element_size() == 2)


def _of_efficient_backward(call: Call) -> int:
    return _of_attention_backward(call, width_step=64) + _of_wide_heads(call, "key", "value")


KERNEL_COPIES: dict[str, Callable[[Call], int]] = {
    "aten.convolution": _of_convolution,
    "aten.convolution_backward": _of_convolution,
    "aten._scaled_dot_product_efficient_attention": lambda call: _of_wide_heads(call, "query"),
    "aten._scaled_dot_product_efficient_attention_backward": _of_efficient_backward,
    "aten._scaled_dot_product_flash_attention_backward": functools.partial(
        _of_attention_backward, width_step=32
    ),
}


def copies_of(node: Node) -> int:
    """If its operands come with the strides that were traced, as they do without Inductor."""
    rule = KERNEL_COPIES.get(str(packet_of(node)))
    return rule(map_arg(arguments(node) | {"result": node}, value_of)) if rule else 0
