"""Attention and its gradients, tile by tile and a few heads at a time.

Whatever the mask holds, they take no more bytes than `Pieces.nbytes` works out from the shapes.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ... import config
from ...config import constants_for
from ...graph.strides import aligned
from ...graph.values import example_sizes, nbytes
from ...ops.formulas import WIDEST_IN_REGISTERS, buffers_of_threads
from .cover import MaskTile, TileKind
from .kernels import Operands, as_bias, fused_backward, fused_forward, is_readable
from .mask import Mask

AS_KERNELS_WRITE = (0, 2, 1, 3)


class _Group(NamedTuple):
    """What one call of a kernel takes of the batch and of the heads."""

    samples: slice
    heads: slice
    key_heads: slice


class Pieces:
    """The sizes of the kernels' calls. A lane is one sample's key head, with its query heads."""

    def __init__(self, query: Tensor, key: Tensor, mask: Mask, *, is_backward: bool) -> None:
        self._mask, constants = mask, constants_for(query.device)
        self._samples, heads, rows, width = example_sizes(query.shape)
        _, self._key_heads, keys, _ = example_sizes(key.shape)
        self._shared = heads // self._key_heads
        length, itemsize = aligned(max(rows, keys), config.ROWS_OF_A_KERNEL), query.itemsize
        lane = _tensors_of_a_lane(query, self._shared, is_backward) * length * width * itemsize
        lane += 4 * self._shared * length * max(4, itemsize)  # Statistics of rows.
        usual = constants.usual_tile_bytes
        allowed = int(max(config.SHARE_OF_AN_ATTENTION_CALL * usual, nbytes(query)))
        # A CPU's backward gives each thread a lane.
        fewest = torch.get_num_threads() if query.is_cpu else 1
        lanes = min(max(fewest, allowed // max(1, lane)), self._samples * self._key_heads)
        self._steps = max(1, lanes // self._key_heads), max(1, min(lanes, self._key_heads))
        row = max(1, mask.bytes_of_a_row(self._steps[0], keys, itemsize))
        most = min(rows, constants.rows_of_a_mask_tile)
        self._bias_bytes = max(row, min(most * row, int(max(usual, nbytes(query) / 2))))
        self._itemsize = itemsize
        self.nbytes = math.prod(self._steps) * lane + self._bias_bytes
        self.nbytes += buffers_of_threads(query, rows, keys, is_backward)

    def groups(self) -> Iterator[_Group]:
        (samples, heads), shared = self._steps, self._shared
        starts = range(0, self._samples, samples), range(0, self._key_heads, heads)
        for sample, head in itertools.product(*starts):
            last = min(self._samples, sample + samples)
            own = slice(head * shared, (head + heads) * shared)
            yield _Group(slice(sample, last), own, slice(head, head + heads))

    def of(
        self, group: _Group, tiles: Sequence[MaskTile]
    ) -> Iterator[tuple[slice, slice, slice, int]]:
        """The samples, rows, keys and kind of each call."""
        for sample, first, last, *ends, kind in tiles:
            samples = group.samples if sample < 0 else slice(sample, sample + 1)
            if not group.samples.start <= samples.start < group.samples.stop:
                continue
            step, keys = last - first, slice(*ends)
            if kind == TileKind.MASKED:
                sizes = samples.stop - samples.start, keys.stop - keys.start, self._itemsize
                step = min(step, self._bias_bytes // self._mask.bytes_of_a_row(*sizes))
            for start in range(first, last, step):
                yield samples, slice(start, min(last, start + step)), keys, kind


def _tensors_of_a_lane(query: Tensor, shared: int, is_backward: bool) -> int:
    """How many of one head's size a call takes. Beside halves, one in float32 counts twice."""
    wide = 2 if query.itemsize == 2 else 0
    if query.is_cpu:
        return shared * (2 + wide) + 2 + 2 * wide if is_backward else shared
    sums = wide if query.size(3) > WIDEST_IN_REGISTERS else 0
    repeated = 2 if shared > 1 else 0
    if not is_backward:
        return shared * (1 + repeated + sums)
    # Three gradients, copies of two operands, and the query's sum. Then the key's two totals.
    own = 5 + max(1, wide) + 2 * sums + (0 if wide else repeated)
    return shared * own + repeated + 2 * wide


@dataclass
class Attention:
    query: Tensor
    key: Tensor
    value: Tensor
    sinks: Tensor | None  # One more score for each row, which has no value.
    mask: Mask
    tiles: Sequence[MaskTile]
    scale: float | None

    def __post_init__(self) -> None:
        self.query, self.key, self.value = map(_readable, (self.query, self.key, self.value))

    def forward(self, result: Tensor, sums: Tensor) -> None:
        """It writes the result, and the log-sum-exp of each row."""
        pieces = Pieces(self.query, self.key, self.mask, is_backward=False)
        for group in pieces.groups():
            for samples, rows, keys, kind in pieces.of(group, self.tiles):
                place = samples, group.heads, rows
                if kind == TileKind.EMPTY:
                    result[place], sums[place] = 0, -math.inf
                else:
                    call = group._replace(samples=samples), rows, keys, kind
                    result[place], sums[place] = fused_forward(self._operands(*call))
            if self.sinks is not None:
                own, lanes = sums[group[:2]], group[:2]
                total = torch.logaddexp(own, self.sinks[lanes][..., 0])
                result[lanes].mul_((own - total).exp_()[..., None].to(result.dtype))
                own.copy_(total)

    def backward(
        self, gradient: Tensor, result: Tensor, sums: Tensor, into: Sequence[Tensor]
    ) -> None:
        """With the sinks in `sums`, the kernels' own formula holds for all other scores."""
        pieces = Pieces(self.query, self.key, self.mask, is_backward=True)
        given = _readable(gradient), _readable(result), sums
        for group in pieces.groups():
            self._gradients_of(group, pieces, given, into)
            if self.sinks is not None:
                lanes = group[:2]
                weighted = (gradient[lanes] * result[lanes]).sum(-1, True, dtype=sums.dtype)
                into[3][lanes] = -weighted * (self.sinks[lanes] - sums[lanes][..., None]).exp()

    def _gradients_of(
        self, group: _Group, pieces: Pieces, given: Sequence[Tensor], into: Sequence[Tensor]
    ) -> None:
        wanted, dtype = [n[group.samples, group.key_heads] for n in into[1:3]], given[2].dtype
        totals = [
            n.zero_() if n.dtype == dtype else torch.zeros_like(n, dtype=dtype) for n in wanted
        ]
        for samples, rows, keys, kind in pieces.of(group, self.tiles):
            place, first = (samples, group.heads, rows), group.samples.start
            if kind == TileKind.EMPTY:
                into[0][place] = 0
                continue
            call = self._operands(group._replace(samples=samples), rows, keys, kind)
            into[0][place], of_key, of_value = fused_backward(call, *(n[place] for n in given))
            inside = slice(samples.start - first, samples.stop - first), slice(None), keys
            totals[0][inside].add_(of_key)
            totals[1][inside].add_(of_value)
            del call, of_key, of_value  # Before the next call makes its own.
        for tensor, total in zip(wanted, totals, strict=True):
            if tensor is not total:
                tensor.copy_(total)

    def _operands(self, group: _Group, rows: slice, keys: slice, kind: int) -> Operands:
        samples, heads, key_heads = group
        key, value = (each[samples, key_heads, keys] for each in (self.key, self.value))
        bias = None
        if kind == TileKind.MASKED:
            bias = as_bias(self.mask.tile(samples, heads, rows, keys), key.dtype)
        query, is_causal = self.query[samples, heads, rows], kind == TileKind.CAUSAL
        return Operands(query, key, value, bias, is_causal, self.scale)


def _readable(tensor: Tensor) -> Tensor:
    return tensor if is_readable(tensor) else tensor.clone(memory_format=torch.contiguous_format)
