"""What the callables promise from one call to the next, and what they refuse."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

from fxpasses import FxPassesError, UnsafeRewriteError, clipped_grad_sum, per_sample_grads

from ..helpers import Wrap, frozen
from .reference import assert_exact, clipped, loop, norms_of, squared_error


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3)).double()


def batch(size):
    return torch.randn(size, 8).double(), torch.randn(size).double()


def summing(model, max_norm=1.0, loss_fn=squared_error, **options):
    return clipped_grad_sum(
        model, loss_fn, max_norm, **{"compiler": "eager", "chunk_size": 4} | options
    )


@pytest.mark.needs_both_compilers
def test_any_batch_size_and_new_weights_without_a_recompile(compiler):
    model = mlp()
    function = summing(model, compiler=compiler)
    function(*batch(3))
    compiled = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for size in (1, 4, 5, 13):
        model[0].weight.data.mul_(0.9)
        model[2].bias = nn.Parameter(torch.randn(3).double())
        x, y = batch(size)
        x = x.t().contiguous().t()
        assert_exact(function(x, y), clipped(loop(model, squared_error, x, y)[0], 1.0))
    assert len(function.report.graphs) == 1
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == compiled


def test_an_empty_batch():
    model = mlp()
    each, losses = per_sample_grads(model, squared_error, return_loss=True)(*batch(0))
    assert (each["0.weight"].shape, losses.shape) == ((0, 16, 8), (0,))
    assert_exact(
        summing(model)(*batch(0)), {n: p.detach() * 0 for n, p in model.named_parameters()}
    )


def test_changes_to_the_model_are_followed():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.power, self.offset = mlp(), 1, torch.zeros(3)
            self.register_buffer("scale", torch.ones(3))

        def forward(self, x):
            return self.body(x) ** self.power * self.scale * (1 + self.training) + self.offset

    model, (x, y) = Scaled(), batch(3)
    function = per_sample_grads(model, squared_error, compiler="eager")
    changes = [
        lambda: None,
        lambda: model.scale.mul_(2),
        lambda: setattr(model, "offset", torch.ones(3)),
        lambda: setattr(model, "power", 2),
        model.eval,
        lambda: model.body[0].requires_grad_(False),
        lambda: model.body.register_forward_hook(lambda module, inputs, output: output.sin()),
    ]
    for change in changes:
        change()
        assert_exact(function(x, y), loop(model, squared_error, x, y)[0])


def test_the_model_and_the_batch_are_left_as_they_were():
    model, (x, y) = nn.Sequential(nn.ReLU(inplace=True), mlp()), batch(3)
    parameters, kept = list(model.parameters()), x.clone()
    with torch.inference_mode():
        result = summing(torch.compile(model, backend="eager"))(x, y)
    assert not any(total.requires_grad for total in result.values())
    assert all(
        a is b and a.grad is None for a, b in zip(parameters, model.parameters(), strict=True)
    )
    assert not any(module._forward_hooks for module in model.modules())
    assert torch.equal(x, kept)


def test_a_parameter_that_a_closure_holds_gets_that_gradient_too(compiler):
    model, (x, y) = mlp(), batch(3)
    weight = model[0].weight

    def loss_fn(output, target):
        return squared_error(output, target) + weight.square().sum()

    function = summing(model, loss_fn=loss_fn, compiler=compiler)
    for _ in range(2):
        assert_exact(function(x, y), clipped(loop(model, loss_fn, x, y)[0], 1.0))
        weight.data.mul_(2)
    assert weight.grad is None


def test_equal_gradients_do_not_share_a_result():
    class Twins(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Parameter(torch.ones(8)), nn.Parameter(torch.ones(8))

        def forward(self, x):
            return x * (self.a + self.b)

    model, (x, y) = Twins().double(), batch(9)
    assert_exact(summing(model)(x, y), clipped(loop(model, squared_error, x, y)[0], 1.0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("autocast", [False, True])
def test_no_samples_contribution_exceeds_the_bound(dtype, autocast, device):
    model = nn.Sequential(
        nn.Embedding(40, 32), nn.Linear(32, 32), nn.LayerNorm(32), nn.Conv1d(3, 4, 2)
    )
    model = model if autocast else model.to(dtype)
    function = summing(model, 0.01, lambda out, _: out.float().square().sum())
    with torch.autocast(device, dtype, enabled=autocast and dtype != torch.float32):
        alone = [function(sample) for sample in torch.randint(40, (40, 1, 3))]
    norms = norms_of({name: torch.stack([one[name] for one in alone]) for name in alone[0]})
    assert 0.99 * 0.01 < norms.min() <= norms.max() <= 0.01


def test_the_bound_holds_when_the_factors_all_but_cancel():
    """The two positions give huge opposite terms, whose sum rounding cannot see."""
    model, function = nn.Linear(64, 64, bias=False), lambda out, _: (out[0, 0] - out[0, 1]).sum()
    function = summing(model, 0.01, function)
    for _ in range(20):
        x = (torch.randn(1, 1, 64) * 1e4).repeat(1, 2, 1) + torch.randn(1, 2, 64)
        assert function(x)["weight"].norm() <= 0.01


def test_padding_contributes_exactly_nothing():
    """Zeros as padding would make this loss NaN."""
    model, (x, y) = mlp(), batch(4)

    def loss_fn(output, target):
        return output.sum() / target.sum()

    function = summing(model, loss_fn=loss_fn)
    assert_exact(function(x[:1], y[:1]), clipped(loop(model, loss_fn, x[:1], y[:1])[0], 1.0))
    y[1:] = torch.inf  # These samples have gradients of exactly zero, so they act as padding must.
    torch.testing.assert_close(function(x[:1], y[:1]), function(x, y), rtol=0, atol=0)


@pytest.mark.parametrize("broken", [[0], [2, 5], [4, 5], list(range(6))])
def test_a_sample_that_is_not_finite_adds_nothing_and_shows_in_the_losses(broken):
    model, (x, y) = mlp(), batch(6)
    expected = loop(model, squared_error, x, y)[0]
    for gradients in expected.values():
        gradients[broken] = 0
    x[broken] = torch.nan
    total, losses = summing(model, return_loss=True)(x, y)
    assert_exact(total, clipped(expected, 1.0))
    assert losses.isnan().nonzero().flatten().tolist() == broken


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(8))

    def forward(self, x):
        self.last = x[0].detach()
        return x


REFUSED = {
    r"'1' \(BatchNorm1d\) writes to '1.num_batches_tracked'": lambda: nn.BatchNorm1d(8),
    r"'1' \(BatchNorm1d\) mixes": lambda: nn.BatchNorm1d(8, track_running_stats=False),
    r"'1' \(Wrap\) mixes": lambda: Wrap(lambda x: x - x.mean(0)),
    r"'1.1' \(Softmax\) mixes": lambda: nn.Sequential(nn.Dropout(), nn.Softmax(0)),
    r"'1.parametrizations.weight.0' \(_SpectralNorm\) writes to .*_u": lambda: (
        parametrizations.spectral_norm(nn.Linear(8, 8))
    ),
    r"'1' \(Linear\) writes to '1.weight_v'": lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
    r"'1' \(Remembers\) replaces its buffer 'last'": Remembers,
    r"'1.1' \(Embedding\) writes to '1.1.weight'": lambda: nn.Sequential(
        Wrap(lambda x: x.argmax(1)), nn.Embedding(8, 8, max_norm=0.1)
    ),
}


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("message", REFUSED)
def test_refused_with_the_modules_name(message, size):
    model = nn.Sequential(nn.Linear(8, 8), REFUSED[message](), nn.Linear(8, 3)).double()
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(UnsafeRewriteError, match=f"module {message}"):
        summing(model)(*batch(size))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_model_that_goes_back_to_training_is_refused_then():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).double().eval()
    function = summing(model)
    function(*batch(2))
    model.train()
    with pytest.raises(UnsafeRewriteError, match="BatchNorm1d"):
        function(*batch(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: summing(F.relu), "must be a plain nn.Module, not function"),
        (lambda: summing(mlp(), loss_fn=None), "loss_fn must be callable"),
        (lambda: summing(mlp(), 0), "max_norm must be a number above 0"),
        (lambda: summing(mlp(), float("nan")), "max_norm must be"),
        (lambda: summing(mlp(), "1"), "max_norm must be"),
        (lambda: summing(mlp(), chunk_size=0), "chunk_size must be"),
        (lambda: summing(mlp(), compiler="tvm"), "unknown compiler"),
        (lambda: summing(frozen(mlp()))(*batch(2)), "no parameter that requires"),
        (lambda: summing(nn.LazyLinear(2))(*batch(2)), "lazy parameters"),
        (
            lambda: summing(mlp())(batch(2)[0], batch(3)[1]),
            r"same first dimension.*\[2, 8\], \[3\]",
        ),
        (lambda: summing(mlp())(batch(2)[0], torch.tensor(1)), "same first dimension"),
        (lambda: summing(mlp())(batch(2)[0], object()), "holds a object"),
        (lambda: summing(mlp())(batch(2)[0].to_sparse()), "sparse or nested"),
        (lambda: summing(mlp(), loss_fn=lambda o, t: o)(*batch(2)), r"gave shape \[1, 3\]"),
        (lambda: summing(mlp(), loss_fn=lambda o, t: t)(*batch(2)), "does not depend on any"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(FxPassesError, match=message):
        call()
