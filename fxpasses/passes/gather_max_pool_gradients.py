"""Max pooling's backward as a gather, which needs no temporaries."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .. import _torch, config
from ..graph.builder import Builder, reroute
from ..graph.meta import GATHERED
from ..graph.nodes import arguments, aten
from ..graph.strides import CHANNELS_LAST, inverse_order, memory_order
from ..graph.values import value_of
from ..liveness.inductor.layout import runs_channels_last
from .infra import Pass, context_of

OFFSETS_TO_INDICES = "prims._low_memory_max_pool_offsets_to_indices.default"


class GatherMaxPoolGradients(Pass):
    """Let each input element ask the windows that cover it whether it was their maximum.

    Inductor scatters instead, into zeros of the input's size, from transposed copies of the
    gradient and of int64 indices. That is often the peak of a frozen network.

    It leaves dilated pooling, and pooling where more than four windows cover an element.
    """

    stage = "joint"

    def decompositions(self) -> dict[Any, Callable[..., Any]]:
        return {aten.max_pool2d_with_indices_backward.default: _gather}

    def rewrite(self, graph_module: GraphModule) -> bool:
        context = context_of(graph_module)
        gathered = [node for node in graph_module.graph.nodes if GATHERED in node.meta]
        for node in gathered:
            if node.meta[GATHERED] > 1 and context.compiler == "inductor":
                _compute_once(node, runs_channels_last(graph_module))
            self.remark(node, "the gradient is gathered, with no scatter into zeros")
        return bool(gathered)


def _compute_once(node: Node, channels_last: bool) -> None:
    """Inductor would repeat the whole gather in each loop that reads it."""
    value, readers = value_of(node), list(node.users)
    if not _torch.inductor.can_force_strides(value.shape):
        return
    order = CHANNELS_LAST if channels_last and value.ndim == 4 else memory_order(value)
    build = Builder(node.next, origin=node)
    size = build.size(node)
    stride = [build.product([size[d] for d in order[i + 1 :]]) for i in inverse_order(order)]
    stored = build.call(_torch.inductor_prims.force_stride_order, node, stride)
    reroute(readers, node, stored)


def _pair(values: Sequence[int]) -> list[int]:
    return list(values) * (2 // len(values))


def _offsets(indices: torch.Tensor, *geometry: list[int]) -> torch.Tensor | None:
    """Each maximum's place in its window, if Inductor makes `indices` from that.

    It would convert them one by one, and again for each element that a window covers.
    """
    source = _torch.tracing.traced_node(indices)
    if source is None or str(source.target) != OFFSETS_TO_INDICES:
        return None
    call = arguments(source)
    if [list(call[name]) for name in ("kernel_size", "stride", "padding")] != list(geometry):
        return None
    # Only a node is left of the offsets, so trace a cast of the indices and have it read that.
    offsets = indices.int()
    cast = _torch.tracing.traced_node(offsets)
    assert cast is not None
    cast.replace_input_with(source, call["self"])
    return offsets


def _gather(
    gradient: torch.Tensor,
    image: torch.Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    indices: torch.Tensor,
) -> Any:
    kernel_size, stride, padding = map(_pair, (kernel_size, stride or kernel_size, padding))
    if not all(isinstance(value, int) for value in (*kernel_size, *stride, *padding, *dilation)):
        return NotImplemented
    covering = [-(-width // step) for width, step in zip(kernel_size, stride, strict=True)]
    if set(dilation) != {1} or covering[0] * covering[1] > config.MOST_POOLING_WINDOWS:
        return NotImplemented
    rows, columns = (torch.arange(length, device=image.device) for length in image.shape[-2:])
    rows = rows[:, None]
    offsets = _offsets(indices, kernel_size, stride, padding)
    winners = indices if offsets is None else offsets
    if statically_known_true(image.size(-2) * image.size(-1) < 2**31):
        winners = winners.int()  # Twice as many fit in a vector.
    exact = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
    terms = []
    # From the first window to the last, which is the order in which the eager kernel adds.
    for back in itertools.product(*(reversed(range(count)) for count in covering)):
        row = (rows + padding[0]) // stride[0] - back[0]
        column = (columns + padding[1]) // stride[1] - back[1]
        # Wrap a window that does not exist to one that does. Inductor can fail on a clamp here.
        window = [
            (i + config.MOST_POOLING_WINDOWS * n) % n
            for i, n in zip((row, column), gradient.shape[-2:], strict=True)
        ]
        index = [None] * (gradient.ndim - 2) + window
        down = rows + padding[0] - row * stride[0]
        across = columns + padding[1] - column * stride[1]
        is_covered = (row == window[0]) & (column == window[1]) & (across < kernel_size[1])
        own = rows * image.size(-1) + columns if offsets is None else down * kernel_size[1] + across
        won = (aten._unsafe_index(winners, index) == own.to(winners.dtype)) & is_covered
        terms.append(torch.where(won, aten._unsafe_index(exact, index), 0))
    result = sum(terms[1:], terms[0]).to(gradient.dtype)
    result = result.contiguous(memory_format=_torch.suggest_memory_format(image))
    if (node := _torch.tracing.traced_node(result)) is not None:
        node.meta[GATHERED] = len(terms)
    return result
