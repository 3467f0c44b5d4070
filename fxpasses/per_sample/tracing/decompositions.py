"""Operators whose batching rules are missing, fail under autocast, or give Inductor slow loops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ...graph.nodes import aten
from ..clipping import widened


def batching_decompositions() -> dict[Any, Callable[..., Any]]:
    layer_norm = [aten.native_layer_norm, aten.native_layer_norm_backward]
    rms_norm = [aten._fused_rms_norm, aten._fused_rms_norm_backward]
    return _torch.get_decompositions([*layer_norm, *rms_norm]) | {
        aten._weight_norm_interface_backward.default: _weight_norm_backward,
        aten.native_group_norm.default: _group_norm,
        aten.native_group_norm_backward.default: _group_norm_backward,
        aten.avg_pool2d_backward.default: _average_pool_backward,
    }


def _weight_norm_backward(
    gradient: Tensor, direction: Tensor, gain: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    operands = (widened(tensor).contiguous() for tensor in (gradient, direction, gain, norms))
    for_direction, for_gain = aten._weight_norm_differentiable_backward(*operands, dim)
    return for_direction.to(direction.dtype), for_gain.to(gain.dtype)


# PyTorch's own rules view an image as groups, which forces a transpose between convolutions that
# run channels-last. These sum each channel first, and form the groups from those few sums.


def _channel_means(image: Tensor) -> Tensor:
    return image.mean(list(range(2, image.ndim))) if image.ndim > 2 else image


def _group_means(by_channel: Tensor, groups: int) -> Tensor:
    return by_channel.unflatten(1, (groups, -1)).mean(2)


def _spread(values: Tensor, image: Tensor) -> Tensor:
    """[batch, groups or channels] as a tensor that broadcasts over `image`."""
    by_channel = values[:, :, None].expand(-1, -1, image.size(1) // values.size(1)).flatten(1)
    # Unlike a view, this makes Inductor store the values, so that its loops over them vectorise.
    ones = [1] * (image.ndim - 2)
    return by_channel.contiguous().as_strided([*by_channel.shape, *ones], [image.size(1), 1, *ones])


def _group_norm(
    image: Tensor, weight: Tensor | None, bias: Tensor | None, *settings: Any
) -> tuple[Tensor, ...]:
    *_, groups, eps = settings
    values = widened(image)
    mean = _group_means(_channel_means(values), groups)
    centred = values - _spread(mean, image)
    scale = (_group_means(_channel_means(centred * centred), groups) + eps).rsqrt()
    result = centred * _spread(scale, image)
    result = result if weight is None else result * _spread(weight[None], image)
    result = result if bias is None else result + _spread(bias[None], image)
    return result.to(image.dtype), mean, scale


def _group_norm_backward(
    gradient: Tensor, image: Tensor, mean: Tensor, scale: Tensor, weight: Any, *settings: Any
) -> tuple[Tensor | None, ...]:
    *_, area, groups, wanted = settings
    gradient = widened(gradient)
    normal = (image - _spread(mean, image)) * _spread(scale, image)
    along, plain = _channel_means(gradient * normal), _channel_means(gradient)
    gain = torch.ones_like(plain[:1]) if weight is None else weight[None]
    slope, offset = (_spread(_group_means(m * gain, groups), image) for m in (along, plain))
    for_image = (gradient * _spread(gain, image) - normal * slope - offset) * _spread(scale, image)
    dtype = image.dtype if weight is None else weight.dtype
    results = for_image.to(image.dtype), *((m.sum(0) * area).to(dtype) for m in (along, plain))
    return tuple(r if is_wanted else None for r, is_wanted in zip(results, wanted, strict=True))


def _average_pool_backward(
    gradient: Tensor,
    image: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    *settings: Any,
) -> Any:
    """Windows that tile the image need no search for the windows that cover an element."""
    rows, columns, divisor = kernel[0], kernel[-1], settings[-1]
    covered = gradient.size(-2) * rows, gradient.size(-1) * columns
    if list(stride or kernel) != list(kernel) or any(padding) or covered != image.shape[-2:]:
        return NotImplemented
    shares = (gradient / (divisor or rows * columns))[..., None, :, None]
    return shares.expand(*gradient.shape[:-1], rows, -1, columns).reshape(image.shape)


# CUDA's fused LSTM and GRU cells have no batching rules. Like the kernels, these compute in float32
# or wider, and pass the gates to backward in a workspace.


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return widened(gates) if bias is None else widened(gates) + bias


def _lstm(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    sums = (_biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)).chunk(4, 1)
    gates = sums[0].sigmoid(), sums[1].sigmoid(), sums[2].tanh(), sums[3].sigmoid()
    admit, keep, candidate, emit = gates
    new_cell = keep * cell + admit * candidate
    results = emit * new_cell.tanh(), new_cell, torch.cat(gates, 1)
    return tuple(result.to(cell.dtype) for result in results)


def _lstm_backward(
    hidden_gradient: Tensor | None,
    cell_gradient: Tensor | None,
    cell: Tensor,
    new_cell: Tensor,
    workspace: Tensor,
    has_bias: bool,
) -> tuple[Tensor | None, ...]:
    admit, keep, candidate, emit = widened(workspace).chunk(4, 1)
    squashed = widened(new_cell).tanh()
    outer = torch.zeros_like(emit) if hidden_gradient is None else widened(hidden_gradient)
    inner = aten.tanh_backward(outer * emit, squashed)
    inner = inner if cell_gradient is None else inner + cell_gradient
    parts = [
        aten.sigmoid_backward(inner * candidate, admit),
        aten.sigmoid_backward(inner * cell, keep),
        aten.tanh_backward(inner * admit, candidate),
        aten.sigmoid_backward(outer * squashed, emit),
    ]
    for_gates = torch.cat(parts, 1).to(cell.dtype)
    return for_gates, (inner * keep).to(cell.dtype), for_gates.sum(0) if has_bias else None


def _gru(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    fresh = _biased(from_input, input_bias).chunk(3, 1)
    recalled = _biased(from_hidden, hidden_bias).chunk(3, 1)
    reset, keep = (fresh[0] + recalled[0]).sigmoid(), (fresh[1] + recalled[1]).sigmoid()
    candidate = (fresh[2] + reset * recalled[2]).tanh()
    workspace = torch.cat([reset, keep, candidate, widened(hidden), recalled[2]], 1)
    return (candidate + keep * (hidden - candidate)).to(hidden.dtype), workspace.to(hidden.dtype)


def _gru_backward(gradient: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    reset, keep, candidate, hidden, recalled = widened(workspace).chunk(5, 1)
    for_candidate = aten.tanh_backward(gradient * (1 - keep), candidate)
    for_reset = aten.sigmoid_backward(for_candidate * recalled, reset)
    for_keep = aten.sigmoid_backward(gradient * (hidden - candidate), keep)
    for_gates = [
        torch.cat([for_reset, for_keep, last], 1).to(gradient.dtype)
        for last in (for_candidate, for_candidate * reset)
    ]
    for_biases = [part.sum(0) if has_bias else None for part in for_gates]
    return *for_gates, (gradient * keep).to(gradient.dtype), *for_biases


CELL_RULES: dict[Any, Callable[..., Any]] = {
    aten._thnn_fused_lstm_cell.default: _lstm,
    aten._thnn_fused_lstm_cell_backward_impl.default: _lstm_backward,
    aten._thnn_fused_gru_cell.default: _gru,
    aten._thnn_fused_gru_cell_backward.default: _gru_backward,
}
