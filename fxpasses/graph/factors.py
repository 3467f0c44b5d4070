"""Weight gradients written as their factors. A graph calls these functions as nodes."""

from collections.abc import Sequence

import torch
from torch import Tensor


def outer_sum(left: Tensor, right: Tensor, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    """For each group, the sum over positions of the outer product of two rows.

    `left` is [groups, positions, m] and `right` is [groups, positions, n]. The result is the
    products as one tensor of `shape`, permuted by `order`.
    """
    return torch.bmm(left.mT, right).reshape(shape).permute(*order)


def row_sum(indices: Tensor, values: Tensor, rows: int) -> Tensor:
    """A table of `rows` rows of zeros, with each of `values` added to the row of its index."""
    return values.new_zeros(rows, values.size(-1)).index_add(0, indices, values)
