"""Operators whose batching rules are missing, fail under autocast, or give Inductor slow loops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .clipping import widened

aten = torch.ops.aten


def decompositions() -> dict[Any, Callable[..., Any]]:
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
