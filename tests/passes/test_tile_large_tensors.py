"""Stretches that are no head. `tests/transforms` has the ways to write a loss on logits."""

import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxpasses
from benchmarks.measure import memory, peak_of
from fxpasses import config

from ..helpers import assert_same_step, check_backend, leaves, line_of, remarks, tile_from

NAME = "TileLargeTensors"
N, WIDTH = 67, 4  # No tile's length divides a prime.


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch, device):
    tile_from(monkeypatch, device, 2**13)
    monkeypatch.setattr(config, "LEAST_BYTES_SPARED_BY_TILES", 0)


def tiled(report):
    return [each for each in report.remarks if re.search(r"made in \d+ tiles", each.reason)]


def contrastive(a, b):
    scores, labels = a[0, 0].exp() * (a @ b.T), torch.arange(len(a))
    return F.cross_entropy(scores, labels) + F.cross_entropy(scores.T, labels)


def info_nce(a, b):
    scores = a @ b.T
    return (scores.logsumexp(0) + scores.logsumexp(1) - 2 * scores.diagonal()).mean()


def sigmoid_pairs(a, b):
    return -F.logsigmoid((2 * torch.eye(len(a)) - 1) * (a @ b.T)).mean()


def chamfer(a, b):
    squares = (a[:, None] - b).square().sum(-1)
    return squares.min(0).values.mean() + squares.min(1).values.mean()


def causal_attention(a, b):
    later = torch.arange(len(a))[:, None] < torch.arange(len(a))
    return (a @ b.T / 2).tanh().masked_fill(later, -torch.inf).softmax(-1) @ b.sin()


def messages(a, b):
    source, target = (torch.arange(16 * len(a)) * step % len(a) for step in (3, 5))
    edges = torch.cat([a[source], b[target]], -1).sin() @ b[:8]
    return a.index_add(0, target, edges.tanh())


def along_rays(a, b):
    samples = (a[:, None] + torch.linspace(0, 1, 16)[:, None]) @ b[:8].T
    weights = (-samples.sigmoid().cumsum(1)).exp()
    return (weights * (samples @ b[:8, :1])).sum(1)


def upsampled(a, b):
    logits = F.conv2d(a[:64].view(8, 2, 4, 4), b[:27].view(6, 2, 3, 3), padding=1)
    labels = torch.arange(8 * 12 * 16).view(8, 12, 16) % 6
    return F.cross_entropy(F.interpolate(logits, (12, 16), mode="bilinear"), labels)


def code_usage(a, b):
    distances = torch.cdist(a, b, p=1)
    usage = (-distances).softmax(1).mean(0)
    return (usage * usage.log()).sum() + b[distances.argmin(1)].mean() + distances.argmin(0).sum()


STRETCHES = [
    *(contrastive, info_nce, sigmoid_pairs, chamfer, causal_attention),
    *(messages, along_rays, upsampled, code_usage),
]


def points(count=N):
    return leaves((count, WIDTH), (count, WIDTH))


@pytest.mark.parametrize("stretch", STRETCHES)
def test_each_kind_of_stretch_is_tiled_under_a_budget(stretch, device):
    args, backend = points(), fxpasses.Backend(compiler="eager", memory_budget="min")
    compiled = torch.compile(stretch, backend=backend, fullgraph=True)
    assert_same_step(compiled, stretch, args)
    assert tiled(backend.report)
    ours, eager = (memory(lambda f=f: f(*args).sum(), device).peak for f in (compiled, stretch))
    assert ours < 0.7 * eager


@pytest.mark.inductor
@pytest.mark.parametrize(
    "stretch", [contrastive, *(pytest.param(s, marks=pytest.mark.slow) for s in STRETCHES[1:])]
)
def test_generated_code(stretch):
    backend = fxpasses.Backend(memory_budget="min")
    assert_same_step(torch.compile(stretch, backend=backend), stretch, points(131))
    assert tiled(backend.report)


@pytest.mark.parametrize("stretch", [contrastive, causal_attention, messages])
def test_every_length_takes_one_graph(stretch):
    backend = fxpasses.Backend(compiler="eager", memory_budget="min")
    compiled = torch.compile(stretch, backend=backend, dynamic=True)
    for count in (N, 101, 9):
        assert_same_step(compiled, stretch, points(count))
    assert len(backend.report.graphs) == 1
    assert tiled(backend.report)


@pytest.mark.parametrize(
    "pick",
    [
        lambda scores, dim: scores.amax(dim),
        lambda scores, dim: scores.max(dim).values,
        lambda scores, dim: scores.min(dim).values,
        lambda scores, dim: scores.max(),
    ],
    ids=["amax", "max", "min", "of all"],
)
def test_a_maximums_gradient_goes_where_eager_sends_it_among_equals(pick):
    def loss(a, b):
        scores = a @ b.T
        return (pick(scores, 0).sum() + pick(scores, 1).sum()).square()

    args = [torch.randint(-1, 2, (N, WIDTH)).float().requires_grad_() for _ in "ab"]
    assert tiled(check_backend(loss, args))


def test_no_exponential_is_compared_with_the_maximum_of_another_loop():
    def loss(a, b):
        scores = (a @ b.T).exp()
        return (scores.amax(0).sum() + scores.amax(1).sum()).square()

    report = check_backend(loss, points())
    assert not tiled(report)
    assert any("`eq.Tensor` needs them whole" in each.reason for each in report.remarks)


def test_a_column_whose_first_tiles_are_all_masked():
    def loss(a, b):
        earlier = torch.arange(N)[:, None] < torch.arange(N)
        scores = (a @ b.T).masked_fill(earlier, -torch.inf)
        return scores.logsumexp(0).sum() + scores.log_softmax(1)[:, 0].sum()

    assert tiled(check_backend(loss, points()))


def test_half_precision_sums_are_taken_in_float32():
    def total(a, b):
        scores = (a @ b.T).sigmoid()
        return scores.sum(0), scores.sum(1)

    args = [torch.zeros(1031, WIDTH, dtype=torch.bfloat16)] * 2
    backend = fxpasses.Backend(compiler="eager")
    torch.testing.assert_close(torch.compile(total, backend=backend)(*args), total(*args))
    assert tiled(backend.report)


@pytest.mark.inductor
def test_dropout_draws_stocks_mask():
    def attend(a, b):
        return (F.dropout((a @ b.T).softmax(-1), 0.3) @ b).square().sum()

    def gradients(backend):
        torch.manual_seed(1)
        return torch.autograd.grad(torch.compile(attend, backend=backend)(*args), args)

    args, backend = points(131), fxpasses.Backend()
    torch.testing.assert_close(gradients(backend), gradients("inductor"), rtol=1e-4, atol=1e-4)
    assert tiled(backend.report)


def mlp(*widths):
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*(n for pair in pairs for n in (nn.Linear(*pair), nn.Tanh())))


def test_a_stretch_whose_gradients_forward_can_take_is_tiled_with_no_budget():
    model = mlp(WIDTH, 64, 64, WIDTH)
    (remark,) = remarks(check_backend(lambda x: model(x).square().mean(), leaves((999, 4))), NAME)
    assert "no matmul runs twice" in remark.reason


def test_one_that_would_be_slower_waits_for_a_budget(device, monkeypatch):
    constants = config.constants_for(torch.device(device))
    monkeypatch.setattr(constants, "multiplications_per_byte_spared", 0)
    model, (x,) = mlp(WIDTH, 256, 256, WIDTH), leaves((2003, WIDTH))
    report = check_backend(model, (x,))
    assert not remarks(report, NAME)
    assert "more time" in remarks(report, NAME, applied=False)[0].reason
    backend = fxpasses.Backend(compiler="eager", memory_budget="min")
    compiled = torch.compile(model, backend=backend)
    assert_same_step(compiled, model, (x,))
    assert "if the budget demands it" in tiled(backend.report)[0].reason
    assert memory(lambda: compiled(x).sum(), device).peak < 2003 * 256 * 4


@pytest.mark.slow
def test_a_budget_does_not_cut_through_a_deep_stretch(device):
    model, x = mlp(WIDTH, *[32] * 14, WIDTH), torch.randn(8191, WIDTH)
    backend = fxpasses.Backend(compiler="eager", memory_budget="min")
    compiled = torch.compile(lambda x: model(x).square().mean(), backend=backend)
    compiled(x).backward()
    assert memory(lambda: compiled(x), device).peak < 8191 * 32 * 4


def test_the_report_names_the_lines_the_axis_the_tiles_and_the_bytes():
    (remark,) = tiled(check_backend(along_rays, points()))
    assert re.search(
        r"in \d+ tiles along dimension 0 of \[67, 16, 8\], which spares", remark.reason
    )
    assert line_of(along_rays, "cumsum") in remark.reason


def test_what_needs_a_tensor_whole_is_named():
    def spectrum(a, b):
        weights = (a @ b.T).softmax(-1) @ torch.ones(N, N)
        return torch.linalg.slogdet(weights + N * torch.eye(N))[1]

    report = check_backend(spectrum, points())
    reasons = [each.source + each.reason for each in remarks(report, NAME, applied=False)]
    assert any(line_of(spectrum, "slogdet") in each and "stay whole" in each for each in reasons)


def test_batch_norm_stays_whole():
    model = nn.Sequential(nn.Linear(WIDTH, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 64))
    check_backend(lambda x: model(x).square().mean(), leaves((999, WIDTH)))


@torch.no_grad()
def test_without_gradients_a_budget_holds_or_refuses(device):
    model, x = mlp(WIDTH, 256, 256, WIDTH), torch.randn(2003, WIDTH)

    def within(budget):
        return torch.compile(model, backend=fxpasses.Backend(None, "eager", memory_budget=budget))

    compiled = within(budget := 2003 * 256 * 2)
    torch.testing.assert_close(compiled(x), model(x))
    assert peak_of(lambda: compiled(x), device) <= budget
    with pytest.raises(fxpasses.MemoryBudgetError, match="needs at least"):
        within("10kB")(x)
