"""Mixtures of experts under a budget, in a loop and as grouped matmuls."""

import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxpasses
from benchmarks.measure import memory
from fxpasses import config

from ..helpers import assert_same_step, remarks, tile_from

WIDTH, EXPERTS, CHOSEN, TOKENS = 16, 4, 2, 1024


class Loop(nn.Module):
    """Dynamo cannot trace it, and would compile each expert for each number of rows."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(Expert() for _ in range(EXPERTS))

    def forward(self, x, weights, chosen):
        total = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows, places = torch.where(chosen == index)
            total.index_add_(0, rows, expert(x[rows]) * weights[rows, places, None])
        return total


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 8 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        gate, up = self.up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


class Grouped(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(EXPERTS, 8 * WIDTH, WIDTH) / 4)
        self.down = nn.Parameter(torch.randn(EXPERTS, WIDTH, 4 * WIDTH) / 8)

    def forward(self, x, weights, chosen):
        experts, order = chosen.flatten().sort()
        ends = (experts <= torch.arange(EXPERTS)[:, None]).sum(1, dtype=torch.int32)
        is_native = x.dtype == torch.bfloat16
        product = F.grouped_mm if is_native else torch.ops.transformers.grouped_mm_fallback
        gate, up = product(x[order // CHOSEN], self.up.mT, offs=ends).chunk(2, -1)
        rows = product(F.silu(gate) * up, self.down.mT, offs=ends)
        rows = torch.empty_like(rows).index_copy_(0, order, rows).view(-1, CHOSEN, WIDTH)
        return (rows * weights.unsqueeze(-1)).sum(1)


class Mixture(nn.Module):
    def __init__(self, kind, depth=3):
        super().__init__()
        self.routers = nn.ModuleList(nn.Linear(WIDTH, EXPERTS) for _ in range(depth))
        self.layers = nn.ModuleList(kind() for _ in range(depth))

    def forward(self, x, preference):
        balance = 0
        for router, layer in zip(self.routers, self.layers, strict=True):
            scores = (router(x) + preference).softmax(-1)
            x, balance = x + layer(x, *scores.topk(CHOSEN)), balance + scores.mean(0).square().sum()
        return x.square().mean() + balance


def routings(dtype=torch.float32):
    """An even one, one in which two experts get all tokens, and one that gives an expert one."""
    x, even = torch.randn(TOKENS, WIDTH, dtype=dtype), torch.zeros(TOKENS, EXPERTS, dtype=dtype)
    lone = even - torch.tensor([9, 0, 0, 0])
    lone[0, 0] = 9
    return [(x, preference) for preference in (even, even + torch.tensor([9, 9, 0, 0]), lone)]


def within(budget, model, compiler="eager"):
    backend = fxpasses.Backend(compiler=compiler, memory_budget=budget)
    return torch.compile(model, backend=backend), backend


def peak(function, model, args):
    model.zero_grad()
    return memory(lambda: function(*args), args[0].device.type).peak


@pytest.mark.parametrize("kind", [Loop, Grouped])
def test_the_budget_holds_for_every_routing_with_no_new_compile(
    kind, monkeypatch, device, compiler
):
    pytest.importorskip("transformers.integrations.moe")
    tile_from(monkeypatch, device, 2**18)
    monkeypatch.setattr(config, "FEWEST_REPEATED_STEPS", 4)
    model, batches = Mixture(kind), routings()
    budget = int(peak(model, model, batches[0]) * (0.5 if kind is Loop else 0.2))
    ours, backend = within(budget, model, compiler)
    assert peak(ours, model, batches[0]) <= budget
    with torch.compiler.set_stance("fail_on_recompile"):
        for args in batches:
            assert peak(ours, model, args) <= budget
            assert_same_step(ours, model, args)
    is_tiled = any("tiles" in each.reason for each in remarks(backend.report, "RepeatWithinBudget"))
    assert is_tiled or kind is Loop


def test_torchs_own_grouped_matmul_is_recomputed_in_tiles(monkeypatch, device):
    tile_from(monkeypatch, device, 2**17)
    layer, (x, preference) = Grouped().bfloat16(), routings(torch.bfloat16)[2]
    weights, chosen = (x[:, :EXPERTS] + preference).softmax(-1).topk(CHOSEN)
    args = x.requires_grad_(), weights.requires_grad_(), chosen

    def loss(*given):
        return layer(*given).float().square().mean()

    ours, wanted = within("min", loss)[0], [*layer.parameters(), *args[:2]]
    both = (torch.autograd.grad(each(*args), wanted) for each in (ours, loss))
    for actual, expected in zip(*both, strict=True):
        assert (actual - expected).norm() < 0.02 * expected.norm()
    assert peak(ours, layer, args) < 0.5 * peak(loss, layer, args)


def eagerly(function, budget="min"):
    return torch.compile(
        lambda *args: torch.compiler.disable(function)(*args),
        backend=fxpasses.Backend(compiler="eager", memory_budget=budget),
    )


def gathering(after=lambda x, rows: None):
    """Returns a function whose saved tensors all come from rows of `x`, and its leaf."""
    weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / 4)

    def function(x):
        rows = x[torch.arange(4 * len(x)) % len(x)] @ weight
        after(x, rows)
        return rows.sin().cos().sum() * 2

    return function, weight


@pytest.mark.parametrize(
    "after",
    [
        lambda x, rows: None,
        lambda x, rows: rows.mul_(2),
        lambda x, rows: rows.data.add_(1),
        lambda x, rows: rows.detach().cpu().numpy().fill(0.25),
        lambda x, rows: x.mul_(3),
        lambda x, rows: rows.mul_(torch.rand_like(rows)),
    ],
    ids=["nothing", "in place", "data", "numpy", "its source", "random"],
)
def test_writes_in_eager_code_and_after_it_leave_the_gradient_right(after):
    (function, weight), x, gradients = gathering(after), torch.randn(TOKENS, WIDTH), []
    for each in (function, eagerly(function)):
        torch.manual_seed(0)
        loss = each(batch := x.clone())
        batch.zero_()
        gradients.append([torch.autograd.grad(loss, weight, retain_graph=n) for n in (True, False)])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize(("budget", "drops"), [("min", True), ("1GB", False)])
def test_eager_code_drops_only_if_it_must_and_leaks_nothing(budget, drops, device):
    function, x = gathering()[0], torch.randn(TOKENS, WIDTH)
    ours = eagerly(function, budget)
    assert (memory(functools.partial(ours, x), device).held < 2 * x.nbytes) == drops
    loss, alive = ours(x), weakref.ref(x.untyped_storage())
    del loss, x
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_step_of_the_optimizer_before_backward_raises(is_fused):
    (function, weight), x = gathering(), torch.randn(TOKENS, WIDTH)
    ours, optimizer = eagerly(function), torch.optim.Adam([weight], fused=is_fused)
    expected = torch.autograd.grad(function(x), weight)
    weight.grad, loss = torch.ones_like(weight), ours(x)
    optimizer.step()
    # One so small is copied. A large one is read again.
    torch.testing.assert_close(torch.autograd.grad(loss, weight), expected)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(config, "NEGLIGIBLE_BYTES", 0)
        loss = ours(x)
    optimizer.step()
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_a_loop_that_dynamo_gave_up_on_under_another_backend_is_traced_again():
    layers, breaks = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), [True]

    def run(x):
        for layer in layers:
            x = layer(x).relu()
            if breaks:
                torch._dynamo.graph_break()
        return x.sum()

    torch.compile(run, backend="eager")(torch.randn(2, 4))
    breaks.clear()
    ours, backend = within("1GB", run)
    ours(torch.randn(2, 4)).backward()
    assert len(backend.report.graphs) == 1
