"""The kernels that layers call on CUDA alone. On the CPU, stand-ins take the same calls."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxpasses
from fxpasses import _torch
from fxpasses.per_sample import dry_run
from fxpasses.per_sample.tracing.decompositions import CELL_RULES

from ..helpers import Wrap, aten, remarks
from .reference import check, squared_error


@pytest.fixture(autouse=True)
def kernels_on_the_cpu():
    kernels = CELL_RULES | _torch.get_decompositions([aten._fused_rms_norm_backward.default])
    kernels[aten._cudnn_init_dropout_state.default] = lambda *_, **__: torch.zeros(1)
    with torch.library._scoped_library("aten", "IMPL") as library:
        for op, kernel in kernels.items():
            library.impl(op, kernel, "CPU")
        yield


def loops(report):
    return [remark.reason for remark in remarks(report, "per_sample", applied=False)]


def fused_step(cell, x, state):
    hidden = state[0] if isinstance(cell, nn.LSTMCell) else state
    gates, biases = (
        (x @ cell.weight_ih.t(), hidden @ cell.weight_hh.t()),
        (cell.bias_ih, cell.bias_hh),
    )
    if isinstance(cell, nn.LSTMCell):
        return aten._thnn_fused_lstm_cell(*gates, state[1], *biases)[:2]
    return aten._thnn_fused_gru_cell(*gates, state, *biases)[0]


class Unrolled(nn.Module):
    def __init__(self, cell, step, result):
        super().__init__()
        self.cell, self.step, self.result = cell, step, result

    def forward(self, x):
        state = (x[:, 0], x[:, 1]) if isinstance(self.cell, nn.LSTMCell) else x[:, 0]
        for row in x.unbind(1):
            state = self.step(self.cell, row, state)
        return state if self.result is None else state[self.result]


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("kind", "result"),
    [(nn.LSTMCell, 0), (nn.LSTMCell, 1), (nn.GRUCell, None)],
    ids=["lstm's output", "lstm's cell", "gru"],
)
def test_cells_batch_and_equal_autograd(kind, result, bias):
    cell = kind(4, 4, bias)
    fused, plain = (Unrolled(cell, step, result) for step in (fused_step, kind.forward))
    assert not loops(check(fused, torch.randn(4, 2, 4), reference=plain))


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_cells_keep_a_narrow_dtype(kind):
    cell, x = kind(4, 4), torch.randn(2, 2, 4)
    result = 0 if kind is nn.LSTMCell else None
    each = fxpasses.per_sample_grads(
        Unrolled(cell, fused_step, result), lambda output, _: output.sum(), compiler="eager"
    )
    expected = {name: gradient.half() for name, gradient in each(x).items()}
    cell.half()
    torch.testing.assert_close(each(x.half()), expected, rtol=1e-2, atol=1e-2)
    assert not loops(each.report)


class FusedRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        result, scale = aten._fused_rms_norm(x, weight.shape, weight, None)
        ctx.save_for_backward(x, scale, weight)
        return result

    @staticmethod
    def backward(ctx, gradient):
        x, scale, weight = ctx.saved_tensors
        return aten._fused_rms_norm_backward(gradient, x, weight.shape, scale, weight, [True] * 2)


def test_rms_norm_batches():
    plain = nn.Sequential(nn.Linear(4, 4), nn.RMSNorm(4))
    fused = nn.Sequential(*plain)
    fused.forward = lambda x: FusedRmsNorm.apply(fused[0](x), fused[1].weight)
    assert not loops(check(fused, torch.randn(4, 3, 4), reference=plain))


@pytest.mark.parametrize("dim", [0, 1])
def test_weight_norm_batches(dim):
    model = nn.utils.parametrizations.weight_norm(nn.Linear(4, 3), dim=dim)
    assert not loops(check(model, torch.randn(4, 4)))


def after_linear(function):
    model = nn.Sequential(nn.Linear(4, 4), Wrap(function))
    return fxpasses.per_sample_grads(model, squared_error, chunk_size=2, compiler="eager")


def test_fused_dropout_batches():
    each = after_linear(lambda x: torch.native_dropout(x, 0.5, True)[0])
    each(torch.randn(2, 4), torch.randn(2))
    assert not loops(each.report)


def test_a_new_seed_for_cudnns_dropout_needs_no_new_graph(device):
    seeds = itertools.count(1)

    def reseeding(x):
        if not isinstance(x, _torch.FakeTensor):  # cuDNN is off in a trace.
            aten._cudnn_init_dropout_state(0.5, True, next(seeds), dtype=torch.uint8, device=device)
        return x

    each = after_linear(reseeding)
    for _ in range(2):
        each(torch.randn(2, 4), torch.randn(2))
    assert len(each.report.graphs) == 1
    assert not loops(each.report)


@pytest.mark.parametrize("kind", ["efficient", "flash", "cudnn"])
def test_the_backward_of_attention_is_not_taken_for_a_checkpoint(kind):
    name = f"_scaled_dot_product_{kind}_attention"
    assert dry_run._draws(getattr(aten, name).default)
    assert not dry_run._draws(getattr(aten, f"{name}_backward").default)


def test_an_operator_without_a_batching_rule_is_named_once():
    each = after_linear(lambda x: F.mish(F.mish(x)))
    each(torch.randn(2, 4), torch.randn(2))
    assert loops(each.report) == ["mish_backward has no batching rule, so it runs once a sample"]


def test_an_operator_on_shared_tensors_alone_is_not_named():
    constant = torch.randn(4, 4)
    assert not _torch.operators.has_batching_rule(aten.renorm.default)
    each = after_linear(lambda x: x @ constant.renorm(2, 0, 1))
    each(torch.randn(2, 4), torch.randn(2))
    assert not loops(each.report)
