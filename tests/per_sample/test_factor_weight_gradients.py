import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from fxpasses.per_sample.clipping import outer_sum
from fxpasses.per_sample.tracing.factor_weight_gradients import FactorWeightGradients

from ..helpers import count, remarks
from ..per_sample.reference import assert_exact, check

NAME = "FactorWeightGradients"


class Uses(nn.Module):
    def __init__(self, function, *shape):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(shape or (40, 40)) / 6)

    def forward(self, x):
        return self.function(x, self.weight)


def rows():
    return torch.randn(4, 3, 40)


def tokens():
    return torch.randint(4, (4, 5))  # With repeats.


FACTORED = {
    "linear": (Uses, F.linear, rows),
    "matmul": (Uses, torch.matmul, rows),
    "one row": (Uses, lambda x, w: x[:, 0] @ w, rows),
    "used twice": (Uses, lambda x, w: F.linear(F.linear(x, w).tanh(), w), rows),
    "used both ways": (Uses, lambda x, w: F.linear(x, w).tanh() @ w, rows),
    "reshaped": (lambda f: Uses(f, 40, 5, 8), lambda x, w: x @ w.flatten(1), rows),
    "permuted": (lambda f: Uses(f, 5, 40, 8), lambda x, w: x @ w.transpose(0, 1).flatten(1), rows),
    "a weight for each head": (
        lambda f: Uses(f, 3, 40, 9),
        lambda x, w: x.transpose(0, 1) @ w,
        rows,
    ),
    "convolution": (lambda f: Uses(f, 9, 3, 38), F.conv1d, rows),
    "embedding": (Uses, F.embedding, tokens),
    "padded embedding": (Uses, lambda x, w: F.embedding(x, w, padding_idx=1), tokens),
    "two lookups": (Uses, lambda x, w: F.embedding(x, w) * F.embedding(x.flip(1).int(), w), tokens),
    "tied head": (Uses, lambda x, w: F.linear(F.embedding(x, w).tanh(), w), tokens),
}
WHOLE = {
    "smaller than its factors": (lambda f: Uses(f, 40, 1), torch.matmul, rows),
    "mul.Tensor has no": (Uses, lambda x, w: x @ (w * 2), rows),
    "has no factors": (Uses, lambda x, w: x @ w + w.square().sum(), rows),
    "embedding_dense": (Uses, lambda x, w: F.embedding(x, w, scale_grad_by_freq=True), tokens),
    "t has no": (Uses, lambda x, w: F.embedding(x, w.t()), tokens),
    "add.Tensor has no": (Uses, lambda x, w: (x @ w)[..., :20] @ w.view(20, 80), rows),
}


@pytest.mark.parametrize("name", FACTORED)
def test_factored(name):
    make, function, batch = FACTORED[name]
    assert len(remarks(check(make(function), batch()), NAME)) == 1


@pytest.mark.parametrize("positions", [32, 33, 70, 131])
def test_norms_from_blocks_of_positions(positions):
    report = check(Uses(F.linear, 270, 270), torch.randn(4, positions, 270) / 99)
    assert len(remarks(report, NAME)) == 1


@pytest.mark.parametrize("reason", WHOLE)
def test_declined(reason):
    make, function, batch = WHOLE[reason]
    (remark,) = remarks(check(make(function), batch()), NAME, applied=False)
    assert reason in remark.reason


def test_alone_it_keeps_the_graphs_values():
    def gradient(weight, x):
        return torch.autograd.grad(((x @ weight).tanh() @ weight).sin().sum(), weight)

    args = torch.randn(40, 40, requires_grad=True).double(), torch.randn(3, 40).double()
    rewritten = FactorWeightGradients()(make_fx(gradient, tracing_mode="fake")(*args)).graph_module
    assert count(rewritten, outer_sum) == 1
    assert_exact(rewritten(*args), gradient(*args))
