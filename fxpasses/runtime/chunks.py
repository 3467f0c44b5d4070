"""Two ways to walk over a head's logits without holding them all.

Both return each row's log-probability of its target, and the wanted gradients of
`-(factors * log_probabilities).sum()`. They compute in the dtype of `factors`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..memory.device import Constants, constants_for


class Sizes(NamedTuple):
    rows: int
    width: int
    classes: int


class Problem(NamedTuple):
    hidden: Tensor  # [rows, width]
    weight: Tensor  # [classes, width]
    bias: Tensor | None
    logits: Tensor | None  # [rows, classes], if they exist anyway
    target: Tensor  # [rows, 1]
    factors: Tensor  # [rows, 1]
    dropped: Tensor | None  # [rows, 1]

    @property
    def sizes(self) -> Sizes:
        return Sizes(len(self.hidden), self.hidden.size(1), len(self.weight))

    def scores(self, rows: slice, classes: slice, buffer: Tensor) -> Tensor:
        """A block of the logits. It is `buffer` unless it had to be widened."""
        if self.logits is not None:
            buffer.copy_(self.logits[rows, classes])
        elif self.bias is None:
            torch.mm(self.hidden[rows], self.weight[classes].t(), out=buffer)
        else:
            torch.addmm(self.bias[classes], self.hidden[rows], self.weight[classes].t(), out=buffer)
        return buffer.to(self.factors.dtype)


def by_classes(problem: Problem, wants_hidden: bool) -> tuple[Tensor, Tensor | None]:
    """A running softmax over blocks of classes, which reads the weight only once."""
    hidden, weight, _, _, target, factors, dropped = problem
    own_rows = weight.index_select(0, target.flatten())  # This also checks the targets' range.
    maximum = torch.full_like(factors, torch.finfo(factors.dtype).min)
    total, picked = torch.zeros_like(factors), torch.zeros_like(factors)
    others = torch.zeros_like(hidden, dtype=factors.dtype) if wants_hidden else None
    parts = _class_parts(problem.sizes, factors.element_size(), constants_for(hidden.device))
    memory = hidden.new_empty(len(hidden) * parts[0].stop)
    for part in parts:
        length = part.stop - part.start
        buffer = memory[: len(hidden) * length].view(-1, length)
        scores = problem.scores(slice(None), part, buffer)
        column = (target - part.start).clamp(0, length - 1)
        is_here = column == target - part.start
        picked = torch.where(is_here, scores.gather(1, column), picked)
        previous, maximum = maximum, torch.maximum(maximum, scores.amax(1, keepdim=True))
        shrink = (previous - maximum).exp()
        total = total * shrink + scores.sub_(maximum).exp_().sum(1, keepdim=True)
        if others is not None:
            # The target's term, p - 1, would cancel in low precision, so it is added at the end.
            scores.scatter_(1, column, scores.gather(1, column).masked_fill_(is_here, 0))
            _accumulate(others.mul_(shrink), buffer.copy_(scores), weight[part])
    picked = picked - maximum - total.log()
    if others is None:
        return picked, None
    others.div_(total).addcmul_(picked.expm1(), own_rows).mul_(factors)
    return picked, others if dropped is None else others.masked_fill_(dropped, 0)


def by_rows(problem: Problem, wanted: Sequence[bool]) -> tuple[Tensor, ...]:
    """Blocks of whole rows, since the weight's gradient needs finished probabilities."""
    hidden, weight, _, _, target, factors, dropped = problem
    picked = torch.empty_like(factors)
    d_hidden = hidden.new_empty(hidden.shape if wanted[0] else 0)
    d_weight = factors.new_zeros(weight.shape if wanted[1] else 0)
    d_bias = factors.new_zeros(len(weight) if wanted[2] else 0)
    parts = _row_parts(problem.sizes, constants_for(hidden.device))
    memory = hidden.new_empty((parts[0].stop, len(weight)))
    for part in parts:
        buffer = memory[: part.stop - part.start]
        scores = problem.scores(part, slice(None), buffer)
        torch.log_softmax(scores, 1, out=scores)
        torch.gather(scores, 1, target[part], out=picked[part])
        scores.exp_().mul_(factors[part]).scatter_add_(1, target[part], -factors[part])
        if dropped is not None:
            scores.masked_fill_(dropped[part], 0)
        gradient = buffer.copy_(scores)
        if wanted[0]:
            torch.mm(gradient, weight, out=d_hidden[part])
        if wanted[1]:
            _accumulate(d_weight, gradient.t(), hidden[part])
        if wanted[2]:
            d_bias += scores.sum(0)
    return picked, d_hidden, d_weight, d_bias


def scratch_bytes(
    sizes: Sizes, itemsizes: tuple[int, int], wanted: Sequence[bool], device: torch.device
) -> int:
    """What a walk takes beyond its results. `itemsizes` are the operands' and the sums'."""
    (rows, width, classes), (narrow, exact), constants = sizes, itemsizes, constants_for(device)
    widened = exact if exact != narrow else 0
    if not (wanted[1] or wanted[2]):
        block = rows * _class_parts(sizes, exact, constants)[0].stop
        return block * (narrow + 2 * widened) + rows * width * (narrow + widened * wanted[0])
    block = _row_parts(sizes, constants)[0].stop * classes
    total = classes * width * wanted[1]
    # A block is widened while the last one still is. The sum is narrowed when all are done.
    return total * widened + max(0, block * (narrow + 2 * widened) - total * bool(widened) * narrow)


def _class_parts(sizes: Sizes, itemsize: int, constants: Constants) -> list[slice]:
    return _parts(sizes.classes, constants.chunk_bytes // max(1, sizes.rows * itemsize), constants)


def _row_parts(sizes: Sizes, constants: Constants) -> list[slice]:
    # Each block passes over the weight and its gradient, so it should not be much smaller.
    return _parts(sizes.rows, min(2 * sizes.width // 3, sizes.rows // 2), constants)


def _parts(length: int, longest: int, constants: Constants) -> list[slice]:
    """Slices of nearly equal length."""
    count = min(-(-length // max(1, longest)), constants.most_chunks)
    step = -(-length // max(1, count))
    return [slice(i, min(i + step, length)) for i in range(0, length, step or 1)] or [slice(0, 0)]


def _accumulate(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
        return
    constants = constants_for(total.device)
    for part in _parts(len(total), constants.chunk_bytes // max(1, total[:1].nbytes), constants):
        total[part] += left[part] @ right
