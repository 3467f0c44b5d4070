"""The formulas that `registry` gives to operators. Each takes a call's example values."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..graph.strides import aligned, is_dense_in
from ..graph.values import elements_of, example_sizes, nbytes, tensors_in

# An operator's arguments by name, and its "result".
Arguments = Mapping[str, Any]

# Above this width of a head, efficient attention sums its results in float32 buffers too.
WIDEST_IN_REGISTERS = 128


def matmul_multiplications(call: Arguments) -> int:
    left = next(call[name] for name in ("mat1", "batch1", "mat", "self") if name in call)
    return math.prod(example_sizes([*call["result"].shape, left.shape[-1]]))


def convolution_multiplications(call: Arguments) -> int:
    image = call["input"] if call["transposed"] else call.get("grad_output", call["result"])
    sizes = example_sizes([*image.shape, *call["weight"].shape[1:]])
    return sum(call.get("output_mask", [True])[:2]) * math.prod(sizes)


def attention_multiplications(call: Arguments) -> int:
    """Backward computes the scores again, and then four products."""
    products = 5 if "out" in call else 2
    return products * math.prod(example_sizes([*call["query"].shape, call["key"].shape[-2]]))


def convolution_scratch(call: Arguments) -> int:
    """oneDNN lays the weight out in blocks, and takes its gradient in that layout too."""
    weight, wanted = call["weight"], call.get("output_mask", (True, False))
    return nbytes(weight) * (2 if wanted[1] else 1) if weight.is_cpu else 0


def attention_scratch(call: Arguments) -> int:
    """A GPU's kernels sum the query's gradient in float32."""
    query = call["query"]
    return 0 if query.is_cpu or query.element_size() == 4 else 2 * nbytes(query)


def convolution_copies(call: Arguments) -> int:
    """A kernel copies each image that is not laid out as it wants: channels-last, or in blocks."""

    def _is_channels_last(image: torch.Tensor) -> bool:
        return image.ndim > 3 and is_dense_in(image, [0, *range(2, image.ndim), 1])

    source, weight = call["input"], call["weight"]
    images = [image for image in (source, call.get("grad_output")) if image is not None]
    is_ambiguous = is_dense_in(weight, range(weight.ndim))
    if _is_channels_last(source) or (_is_channels_last(weight) and not is_ambiguous):
        return sum(nbytes(image) for image in images if not _is_channels_last(image))
    result = call["result"][0] if len(images) > 1 else call["result"]
    return sum(map(nbytes, images if result is None else [*images, result]))


def attention_backward_copies(call: Arguments, width_step: int = 32) -> int:
    """Its sums are padded to whole tiles, and each query head gets its own keys' gradient."""
    batch, heads, length, width = example_sizes(call["query"].shape)
    padded = batch * heads * aligned(length, 128) * (aligned(width, width_step) + 2)
    total = 4 * (padded - batch * heads * length * width)
    group = heads // example_sizes(call["key"].shape)[1]
    total += group * (nbytes(call["key"]) + nbytes(call["value"])) if group > 1 else 0
    given = call.get("grad_out", call.get("grad_out_")), call["out"]
    return total + sum(nbytes(tensor) for tensor in given if not is_dense_in(tensor, [0, 2, 1, 3]))


def wide_head_copies(call: Arguments, names: Sequence[str] = ("query",)) -> int:
    is_wide = example_sizes(call["value"].shape)[-1] > WIDEST_IN_REGISTERS
    return 2 * sum(nbytes(call[n]) for n in names if is_wide and call[n].element_size() == 2)


def efficient_backward_copies(call: Arguments) -> int:
    return attention_backward_copies(call, 64) + wide_head_copies(call, ("key", "value"))


def buffers_of_threads(query: torch.Tensor, rows: int, keys: int, is_backward: bool) -> int:
    """In a CPU's fused attention, each has a block of scores, and in backward their gradients."""
    scores = min(rows, 256) * (min(keys, 512) + example_sizes(query.shape)[-1])
    itemsize = {2: 6, 4: 4, 8: 8}[query.itemsize] * (2 if is_backward else 1)
    return torch.get_num_threads() * scores * itemsize if query.is_cpu else 0


def multiplications_of_first(call: Arguments) -> int:
    """Of a matmul whose left factor comes first. Groups share out one of its dimensions."""
    left, result = next(iter(call.values())), tensors_in([call["result"]])[0]
    shape = left.shape[-2:] if result.ndim < left.ndim else left.shape
    return math.prod(example_sizes([*shape, result.size(-1)]))


def multiplications_of_gradients(call: Arguments) -> int:
    return 2 * math.prod(example_sizes([*call["input"].shape, call["weight"].size(-1)]))


def dequantized_weight(call: Arguments) -> int:
    """A 4-bit matmul of many rows makes it whole."""
    elements = math.prod(example_sizes(call["shapeB"]))
    return elements * (call["A"].itemsize + _unpacking_bytes(call["A"]))


def dequantizing_scratch(call: Arguments) -> int:
    return elements_of(call["result"]) * _unpacking_bytes(call["A"])


def _unpacking_bytes(operand: torch.Tensor) -> int:
    """For each weight. Where a CPU has no kernel for it, it goes by way of indices and float32."""
    return 12 if operand.is_cpu else 1


def int32_sums(call: Arguments) -> int:
    """An 8-bit matmul has them whole before it scales them, which a CPU does in float32."""
    return elements_of(tensors_in([call["result"]])[0]) * (12 if call["A"].is_cpu else 4)


def pooling_indices(call: Arguments) -> int:
    """With no generated code, offsets and indices are converted by way of many int64 tensors."""
    return elements_of(call["result"]) * torch.int64.itemsize * (2 * len(call["kernel_size"]) + 3)
