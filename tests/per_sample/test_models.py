"""Whole layers and models, against a loop over samples."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import fxpasses
from fxpasses.per_sample.tracing import batchable

from ..helpers import Wrap, frozen, remarks, torchrun
from .reference import assert_exact, check, is_batched, loop, squared_error


class Subclassed(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) * self.weight.mean() + F.conv2d(x, self.weight.flip(0))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0] ** 2


def writes(x):
    padded = torch.zeros(len(x), 5, 9, dtype=x.dtype)
    padded[:, 1:, :8] = x
    padded[:, 0].add_(x[:, 0].sum(-1, keepdim=True))
    return padded.mul_(2)


def after_linear(*layers):
    return lambda: nn.Sequential(nn.Linear(8, 8), *layers)


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True, activation="gelu")
    return nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)


def convnet():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"),
        nn.GroupNorm(2, 4),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 16, 3),
        nn.Flatten(),
        nn.Linear(16, 3),
    )


ROWS, IMAGES = (4, 8), (2, 6, 6)
MODELS = {
    "convnet": (convnet, IMAGES),
    "layer norm": (after_linear(nn.LayerNorm(8)), ROWS),
    "group norm of vectors": (after_linear(nn.GroupNorm(2, 8)), (8,)),
    "group norm without weights": (after_linear(nn.GroupNorm(2, 4, affine=False)), ROWS),
    "tiled average": (after_linear(nn.AvgPool2d((2, 4), divisor_override=3)), (2, *ROWS)),
    "other averages": (after_linear(nn.AvgPool2d(3), nn.AvgPool2d(2, 1, 1)), (2, *ROWS)),
    "rms norm": (after_linear(nn.RMSNorm(8)), ROWS),
    "instance norm": (after_linear(nn.InstanceNorm1d(4, affine=True)), ROWS),
    "batch norm in eval": (after_linear(nn.BatchNorm1d(4).eval()), ROWS),
    "transformer": (encoder, ROWS),
    "transformer in eval": (lambda: encoder().eval(), ROWS),
    "causal attention": (
        after_linear(
            Wrap(lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=True))
        ),
        ROWS,
    ),
    "in place": (lambda: nn.Sequential(nn.ELU(inplace=True), nn.Linear(8, 8), nn.SiLU(True)), ROWS),
    "writes to slices": (after_linear(Wrap(writes)), ROWS),
    "weight norm": (lambda: parametrizations.weight_norm(nn.Conv2d(2, 3, 3)), IMAGES),
    "old weight norm": (lambda: nn.utils.weight_norm(nn.Conv2d(2, 3, 3)), IMAGES),
    "orthogonal": (lambda: parametrizations.orthogonal(nn.Linear(8, 8)), ROWS),
    "spectral norm in eval": (lambda: parametrizations.spectral_norm(nn.Linear(8, 8)).eval(), ROWS),
    "subclass": (lambda: Subclassed(2, 3, 3), IMAGES),
    "shared layer": (lambda: nn.Sequential(layer := nn.Linear(8, 8), nn.Tanh(), layer), ROWS),
    "lstm": (lambda: nn.LSTM(8, 16, batch_first=True), ROWS),
    "gru": (lambda: nn.GRU(8, 6, batch_first=True, bidirectional=True), ROWS),
    "prelu": (after_linear(nn.PReLU(4)), ROWS),
    "no batching rule": (after_linear(Wrap(lambda x: x.logcumsumexp(1).renorm(2, 0, 1))), ROWS),
    "custom function": (after_linear(Wrap(Cube.apply)), ROWS),
    "checkpoint": (
        after_linear(
            Wrap(lambda x: torch.utils.checkpoint.checkpoint(F.gelu, x, use_reentrant=False))
        ),
        ROWS,
    ),
    "written for one sample": (after_linear(Wrap(lambda x: x.view(32))), ROWS),
    "partly frozen": (lambda: frozen(convnet(), "0.bias", "4.weight"), IMAGES),
}


@pytest.mark.parametrize("name", MODELS)
def test_equal_to_a_loop(name):
    make, shape = MODELS[name]
    assert is_batched(check(make(), torch.randn(4, *shape)))


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.body, self.head = nn.Embedding(50, 8), encoder(), nn.Linear(8, 50)
        self.head.weight, self.unused = self.table.weight, nn.Parameter(torch.ones(2, 2))
        self.scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, tokens, padding=None, shift=0):
        return (
            self.head(self.body(self.table(tokens), src_key_padding_mask=padding)) * self.scale
            + shift
        )


def next_token(logits, target):
    return F.cross_entropy(logits[0], target[0])


def test_tuples_dicts_and_constants():
    tokens, target = torch.randint(50, (2, 4, 3))
    padding = torch.arange(3) > torch.randint(3, (4, 1))
    assert is_batched(check(Language(), (tokens, padding), target, next_token))
    check(
        Language(),
        {"tokens": tokens, "shift": 2},
        {"y": target},
        lambda o, t: next_token(o, t["y"]),
    )


@pytest.mark.inductor
@pytest.mark.slow
def test_generated_code():
    report = check(convnet(), torch.randn(4, *IMAGES), compiler="inductor")
    assert remarks(report, "FactorWeightGradients")


@pytest.mark.parametrize(
    "function",
    [lambda x: x if x.sum() > 0 else x * x, lambda x: x[x > 0], lambda x: x * x.max().item()],
    ids=["branch", "mask", "item"],
)
def test_what_depends_on_values_runs_one_sample_at_a_time(function):
    model = after_linear(Wrap(lambda x: torch.stack([function(row).sum() for row in x])))()
    (remark,) = check(model, torch.randn(4, 8), batched=False).remarks
    assert "one at a time" in remark.reason


def test_a_wrong_batching_rule_is_caught(monkeypatch):
    monkeypatch.setitem(batchable.REPLACEMENTS, torch.ops.aten.tanh.default, torch.sin)
    (remark,) = check(after_linear(nn.Tanh())(), torch.randn(4, 8), batched=False).remarks
    assert "disagrees with autograd" in remark.reason


def test_complex_weights():
    model = nn.Linear(8, 8, dtype=torch.complex128)
    check(model, torch.randn(4, 8, dtype=torch.complex128), loss_fn=lambda out, _: out.abs().sum())


def test_sparse_and_bagged_embeddings():
    check(nn.Embedding(9, 4, sparse=True), torch.randint(9, (4, 3)), batched=None)
    check(nn.EmbeddingBag(9, 4), torch.randint(9, (4, 3)), batched=None)


def test_dropout_draws_a_mask_for_each_sample_and_backward_uses_it(compiler):
    """A sample's mask shows in its bias gradient, so the loop can be given the same one."""
    model = nn.Sequential(nn.Linear(8, 64), nn.Dropout(0.5)).double()
    x, target = torch.randn(1, 8).double().expand(5, 8), torch.randn(1).double().expand(5)
    options = {"return_loss": True, "chunk_size": 3, "compiler": compiler}
    actual = fxpasses.per_sample_grads(model, squared_error, **options)(x, target)
    masks = (actual[0]["0.bias"] != 0) * 2.0
    assert len(masks.unique(dim=0)) == 5
    fixed = copy.deepcopy(model)
    fixed.forward = lambda x, mask: fixed[0](x) * mask
    assert_exact(actual, loop(fixed, squared_error, (x, masks), target))


@pytest.mark.slow
def test_fsdp2_on_two_ranks(device):
    if device != "cpu":
        pytest.skip("gloo runs on the CPU")
    assert torchrun("--module", "tests.per_sample.sharded").count("equal to the loop") == 2
