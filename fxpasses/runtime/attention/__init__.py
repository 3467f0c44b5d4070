"""The operators that run attention with a mask which never exists whole.

`cover_mask` runs once for each mask of a step. Each layer's `attention` then reads its tiles.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _torch, config
from ...graph.values import example_sizes, nbytes
from ...ops.formulas import Arguments
from ...ops.registry import KERNEL_COPIES, SCRATCH
from ...planning.tiles.price import sum_dtype
from .cover import MaskTile, cover, rows_at_once
from .kernels import is_readable
from .loops import AS_KERNELS_WRITE, Attention, Pieces
from .mask import Mask, has_rows_and_keys, is_packed, pack_rows


def _cover_mask(
    vectors: Sequence[Tensor], program: str, rows: int, keys: int, width: int, device: torch.device
) -> tuple[Tensor, list[Tensor]]:
    """A table of the tiles on the host, and copies of the vectors, which may be the caller's.

    A boolean matrix is copied as bits. Any other is not copied, since eager mode saves it too.
    """
    table, copies = _empty_cover(vectors, program, rows, keys, width, device)
    mask, unwritten = Mask(program, [each.to(device) for each in vectors], device), iter(copies)
    for given, shaped, dims in zip(vectors, mask.vectors, mask.program.vectors, strict=True):
        if is_packed(dims, given.dtype):
            step = rows_at_once(mask, rows, keys)[0]
            for part, into in zip(
                shaped.split(step, 2), next(unwritten).split(step, 2), strict=True
            ):
                pack_rows(part, into)
        elif not has_rows_and_keys(dims):
            next(unwritten).copy_(given)
    with _torch.without_autocast():
        tiles = cover(mask, rows, keys, width)
    table[0], table[1 : 1 + len(tiles)] = len(tiles), table.new_tensor(tiles)
    return table, copies


def _empty_cover(
    vectors: Sequence[Tensor], program: str, rows: int, keys: int, width: int, device: torch.device
) -> tuple[Tensor, list[Tensor]]:
    mask, copies = Mask(program, vectors, device), []
    for given, shaped, dims in zip(vectors, mask.vectors, mask.program.vectors, strict=True):
        if is_packed(dims, given.dtype):
            shape = *shaped.shape[:3], (keys + 7) // 8
            copies.append(torch.empty(shape, dtype=torch.uint8, device=device))
        elif not has_rows_and_keys(dims):
            copies.append(torch.empty(given.shape, dtype=given.dtype, device=device))
    length = mask.samples * rows + 1
    return torch.empty(length, len(MaskTile._fields), dtype=torch.int32, device="cpu"), copies


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    table: Tensor,
    vectors: Sequence[Tensor],
    program: str,
    scale: float | None,
    order: Sequence[int],
) -> tuple[Tensor, Tensor]:
    """The result, whose dimensions are laid out in `order`, and each row's log-sum-exp."""
    results = _empty_results(query, order)
    with _torch.without_autocast():
        _of(query, key, value, sinks, table, vectors, program, scale).forward(*results)
    return results


def _empty_results(query: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    result = torch.empty_permuted(query.shape, others[-1], dtype=query.dtype, device=query.device)
    return result, query.new_empty(query.shape[:3], dtype=sum_dtype(query.dtype))


def _attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    table: Tensor,
    vectors: Sequence[Tensor],
    program: str,
    scale: float | None,
    grad_out: Tensor,
    out: Tensor,
    logsumexp: Tensor,
) -> list[Tensor]:
    gradients = _empty_gradients(query, key, value, sinks)
    with _torch.without_autocast():
        attention = _of(query, key, value, sinks, table, vectors, program, scale)
        attention.backward(grad_out, out, logsumexp, gradients)
    return gradients


def _empty_gradients(*args: Any) -> list[Tensor]:
    return [
        torch.empty_permuted(each.shape, AS_KERNELS_WRITE, dtype=each.dtype, device=each.device)
        for each in args[:4]
        if each is not None
    ]


def _of(*args: Any) -> Attention:
    query, key, value, sinks, table, vectors, program, scale = args
    tiles = list(map(MaskTile._make, table[1 : 1 + int(table[0, 0])].tolist()))
    return Attention(query, key, value, sinks, Mask(program, vectors, query.device), tiles, scale)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    *tensors, vectors, ctx.program, ctx.scale, _ = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*tensors, *output, *vectors)


def _differentiate(ctx: Any, gradient: Tensor, _: Any) -> tuple[Any, ...]:
    *given, result, sums = ctx.saved_tensors[:7]
    vectors = list(ctx.saved_tensors[7:])
    settings = vectors, ctx.program, ctx.scale
    found = attention_operators().backward(*given, *settings, gradient, result, sums)
    return *[*found, None, None][:5], [None] * len(vectors), None, None, None


def _whole_mask(
    vectors: Sequence[Tensor], program: str, rows: int, keys: int, device: torch.device
) -> Tensor:
    """It is traced into its steps, which Inductor and the loops over tiles then take in."""
    mask = Mask(program, [vector.to(device) for vector in vectors], device)
    return mask.tile(slice(None), slice(None), slice(0, rows), slice(0, keys))


def _scratch(call: Arguments) -> int:
    mask = Mask(call["program"], call["vectors"], call["query"].device)
    return Pieces(call["query"], call["key"], mask, is_backward="out" in call).nbytes


def _scratch_of_cover(call: Arguments) -> int:
    mask = Mask(call["program"], call["vectors"], call["device"])
    rows, keys = example_sizes([call["rows"], call["keys"]])
    return (
        rows_at_once(mask, rows, keys)[1]
        + config.BYTES_OF_A_ROWS_SUMMARY * _torch.sizes.example_size(mask.samples) * rows
    )


def _copies(call: Arguments) -> int:
    read = (call[name] for name in ("query", "key", "value", "grad_out", "out") if name in call)
    return sum(nbytes(tensor) for tensor in read if not is_readable(tensor))


SCRATCH["fxpasses.cover_mask"] = _scratch_of_cover
for _name in ("fxpasses.attention", "fxpasses.attention_backward"):
    SCRATCH[_name], KERNEL_COPIES[_name] = _scratch, _copies


class AttentionOperators(NamedTuple):
    cover_mask: Any
    forward: Any
    backward: Any
    whole_mask: Any


@functools.cache
def attention_operators() -> AttentionOperators:
    """They are registered on first use, so that importing fxpasses registers nothing."""
    kernels: dict[str, tuple[Any, Any]] = {
        "cover_mask": (_cover_mask, _empty_cover),
        "attention": (_attention, _empty_results),
        "attention_backward": (_attention_backward, _empty_gradients),
    }
    for name, (kernel, fake) in kernels.items():
        torch.library.custom_op(f"fxpasses::{name}", kernel, mutates_args=()).register_fake(fake)
    torch.library.register_autograd("fxpasses::attention", _differentiate, setup_context=_save)
    name = "fxpasses::whole_mask"
    torch.library.define(name, torch.library.infer_schema(_whole_mask, mutates_args=()))
    torch.library.impl(name, "CompositeImplicitAutograd", _whole_mask)
    found = (getattr(torch.ops.fxpasses, name).default for name in (*kernels, "whole_mask"))
    return AttentionOperators(*found)
