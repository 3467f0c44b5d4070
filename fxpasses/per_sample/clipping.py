"""Each sample's norm, and the sum of the clipped gradients, from whole gradients or factors."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import config


def outer_sum(left: Tensor, right: Tensor, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    """For each group, the sum over positions of the outer product of two rows.

    `left` is [groups, positions, m] and `right` is [groups, positions, n]. The result is the
    products as one tensor of `shape`, permuted by `order`.
    """
    return torch.bmm(left.mT, right).reshape(shape).permute(*order)


def row_sum(indices: Tensor, values: Tensor, rows: int) -> Tensor:
    """A table of `rows` rows of zeros, with each of `values` added to the row of its index."""
    return values.new_zeros(rows, values.size(-1)).index_add(0, indices, values)


class Whole(NamedTuple):
    """Like the two below: one parameter's gradients, with the samples first."""

    gradients: Tensor

    def squared_norms(self) -> Tensor:
        squares = (self.gradients * self.gradients.conj()).real
        return squares.unsqueeze(-1).sum(list(range(1, squares.ndim + 1)))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return _weighted(self.gradients, weights).sum(0)


class Outer(NamedTuple):
    left: Tensor
    right: Tensor
    shape: Sequence[int]
    order: Sequence[int]

    def squared_norms(self) -> Tensor:
        positions = self.left.size(-2)
        if positions <= 1:
            return (self.left.square().sum(-1) * self.right.square().sum(-1)).sum((1, 2))
        # The matrix of products is symmetric, so a block below the diagonal counts twice.
        step = max(config.SMALLEST_BLOCK, -(-positions // config.MOST_BLOCKS))
        totals, sizes = [], []
        for start in range(0, positions, step):
            left, right = (factor[:, :, start:] for factor in (self.left, self.right))
            products = (left @ left[:, :, :step].mT) * (right @ right[:, :, :step].mT)
            below = products[:, :, step:]
            totals.append(products.sum((2, 3)) + below.sum((2, 3)))
            sizes.append(products.diagonal(dim1=2, dim2=3))
        return _with_rounding(torch.stack(totals).sum(0), torch.cat(sizes, 2)).sum(1)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        left, right = self.left, self.right
        if left.size(-1) <= right.size(-1):
            left = _weighted(left, weights)
        else:
            right = _weighted(right, weights)
        left, right = (factor.transpose(0, 1).flatten(1, 2) for factor in (left, right))
        return outer_sum(left, right, self.shape, self.order)


class Rows(NamedTuple):
    indices: Tensor
    values: Tensor
    rows: int

    def squared_norms(self) -> Tensor:
        same_row = self.indices[:, :, None] == self.indices[:, None, :]
        products = (self.values @ self.values.mT) * same_row
        return _with_rounding(products.sum((1, 2)), self.values.square().sum(-1))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        values = _weighted(self.values, weights)
        return row_sum(self.indices.flatten(), values.flatten(0, 1), self.rows)


Gradients = Whole | Outer | Rows
FACTORED: dict[Any, Callable[..., Gradients]] = {outer_sum: Outer, row_sum: Rows}


def clipped_sums(
    parts: Sequence[Gradients], counted: Tensor, max_norm: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Each sample's norm, and the clipped sum of those that `counted` marks, at least float32."""
    parts = [type(part)(*map(widened, part)) for part in parts]
    squares = [part.squared_norms().to(counted.device) for part in parts]
    norms = torch.stack(squares).sum(0).sqrt()
    weights = torch.where(counted, (max_norm / norms).clamp(max=1), 0)
    return norms, [part.weighted_sum(weights) for part in parts]


def safe_bound(max_norm: float, dtypes: Sequence[torch.dtype]) -> float:
    """A bound that still holds once norms, and then results of these dtypes, are rounded."""
    coarsest = max(torch.finfo(dtype).eps for dtype in dtypes)
    return max_norm * (1 - coarsest / 2 - 8 * min(coarsest, torch.finfo(torch.float32).eps))


def widened(value: Any) -> Any:
    is_narrow = isinstance(value, Tensor) and value.is_floating_point() and value.element_size() < 4
    return value.float() if is_narrow else value


def _with_rounding(total: Tensor, sizes: Tensor) -> Tensor:
    """Terms that cancel leave an error in proportion to their sizes. A norm must not fall short."""
    return total.clamp(min=0) + torch.finfo(total.dtype).eps * sizes.sqrt().sum(-1).square()


def _weighted(tensor: Tensor, weights: Tensor) -> Tensor:
    weights = weights.to(tensor.device, tensor.dtype)
    return tensor * weights.reshape(-1, *[1] * (tensor.ndim - 1))


@contextlib.contextmanager
def full_precision_matmuls() -> Iterator[None]:
    """PyTorch has an old setting and newer ones, and raises on reading the old if they disagree."""
    libraries: list[Any] = [torch.backends.cuda, torch.backends.mkldnn]
    before = [(library.matmul, library.matmul.fp32_precision) for library in libraries]
    if all(precision in ("none", "ieee") for _, precision in before):
        yield
        return
    for matmul, _ in before:
        matmul.fp32_precision = "ieee"
    old_setting = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(old_setting)
        for matmul, precision in before:
            # A value that was inherited from a wider setting must go on following it.
            matmul.fp32_precision = "none"
            if matmul.fp32_precision != precision:
                matmul.fp32_precision = precision
