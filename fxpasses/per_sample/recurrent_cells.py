"""CUDA's fused LSTM and GRU cells as pointwise operators. They have no batching rules.

Like the kernels, these compute in float32 or wider, and pass the gates to backward in a workspace.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .clipping import widened

aten = torch.ops.aten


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
