"""The operators with which a tile runs its matmuls."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from ... import _torch, config
from ...graph.values import elements_of, example_sizes
from ...ops.formulas import Arguments
from ...ops.registry import SCRATCH


def _add_product(total: Tensor, left: Tensor, right: Tensor, beta: int) -> None:
    """`total = beta * total + left @ right`. The total may be wider than the factors."""
    add = torch.addmm if total.ndim == 2 else torch.baddbmm
    if total.dtype == left.dtype:
        add(total, left, right, beta=beta, out=total)
    elif total.is_cuda:
        add(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    else:
        rows, inner = _parts_of(left)
        for some in inner:
            wide = right[..., some, :].to(total.dtype)
            for part in rows:
                target = total[..., part, :]
                add(target, left[..., part, some].to(total.dtype), wide, beta=beta, out=target)
            beta = 1


def _parts_of(left: Tensor) -> tuple[list[slice], list[slice]]:
    """A CPU widens the factors, so it cuts the longer side of the left one."""

    def parts(length: int, is_cut: bool) -> list[slice]:
        step = max(1, -(-length // config.WIDENED_PARTS) if is_cut else length)
        return [slice(start, start + step) for start in range(0, length, step)]

    rows, inner = example_sizes(left.shape[-2:])
    return parts(rows, rows >= inner), parts(inner, rows < inner)


def _widened_bytes(call: Arguments) -> int:
    total, left, right = call["total"], call["left"], call["right"]
    if total.dtype == left.dtype or total.is_cuda:
        return 0
    rows, inner = (max(1, len(parts)) for parts in _parts_of(left))
    return total.itemsize * (elements_of(left) // rows + 2 * elements_of(right)) // inner


SCRATCH["fxpasses.add_product"] = _widened_bytes


@functools.cache
def add_product() -> Any:
    """It is registered on first use, so that importing fxpasses registers nothing."""
    name, schema = (
        "fxpasses::add_product",
        "(Tensor(a!) total, Tensor left, Tensor right, int beta) -> ()",
    )
    torch.library.define(name, schema, tags=[torch.Tag.flexible_layout])
    torch.library.impl(name, "default", _add_product)
    torch.library.register_fake(name, lambda *_: None)
    return torch.ops.fxpasses.add_product.default


def _grouped_mm(left: Tensor, right: Tensor, offs: Tensor) -> Tensor:
    """As `torch._grouped_mm` of a matrix, which can be traced in bfloat16 alone."""
    result = _empty_product(left, right, offs).zero_()
    for group, (start, stop) in enumerate(itertools.pairwise([0, *offs.tolist()])):
        if start < stop and right.ndim == 3:
            torch.mm(left[start:stop], right[group], out=result[start:stop])
        elif start < stop:
            torch.mm(left[:, start:stop], right[start:stop], out=result[group])
    return result


def _empty_product(left: Tensor, right: Tensor, offs: Tensor) -> Tensor:
    return left.new_empty(*offs.shape[: 3 - right.ndim], left.size(0), right.size(-1))


@functools.cache
def grouped_mm() -> Any:
    definition = torch.library.custom_op(
        "fxpasses::grouped_mm", _grouped_mm, mutates_args=(), tags=[torch.Tag.flexible_layout]
    )
    definition.register_fake(_empty_product)
    return _torch.operators.default_overload(definition)
