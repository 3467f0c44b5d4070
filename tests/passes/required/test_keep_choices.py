"""A recomputed value never meets forward's in a choice, or in a softmax's exponent."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxpasses
from fxpasses import _torch
from fxpasses.config import constants_for

from ...helpers import aten, leaves, remarks, slow, tile_from

NAME = "KeepChoices"

CHOICES = {
    "top k": lambda h: h * (h >= h.topk(4).values[..., -1:]),
    "maximum": lambda h: h + h.amax(1, keepdim=True),
    "above the k-th": lambda h: (h - h.topk(4).values[..., -1:]).relu(),
    "threshold": lambda h: h * (h > 0.3),
    "routing": lambda h: h * h.gather(-1, h.argmax(-1, keepdim=True)),
}


class Blocks(nn.Module):
    def __init__(self, inside, depth=2, width=32):
        super().__init__()
        self.inside = inside
        self.ups = nn.ModuleList(nn.Linear(width, 4 * width) for _ in range(depth))
        self.downs = nn.ModuleList(nn.Linear(4 * width, width) for _ in range(depth))

    def forward(self, x):
        for up, down in zip(self.ups, self.downs, strict=True):
            x = x + down(self.inside(F.gelu(up(x))))
        return x.float().square().mean()


def gradient(function, model, *args):
    found = torch.autograd.grad(function(*args), [*model.parameters()])
    return torch.cat([each.flatten().double() for each in found])


def error_of(model, args, compiler, budget):
    compiled = torch.compile(model, backend=fxpasses.Backend(None, compiler, memory_budget=budget))
    actual, expected = gradient(compiled, model, *args), gradient(model, model, *args)
    return (actual - expected).norm() / expected.norm()


@pytest.fixture
def halves(monkeypatch):
    """The operators of each graph that is handed on, for a step through Inductor's front end."""
    found, as_output_code = [], _torch.inductor.as_output_code

    def record(half):
        is_backward = any("tangents" in node.name for node in half.graph.nodes)
        found.append((is_backward, [node.target for node in half.graph.nodes]))
        return as_output_code(half)

    monkeypatch.setattr(_torch.inductor, "as_output_code", record)
    monkeypatch.setattr(_torch, "compile_fx_inner", lambda half, *_, **__: record(half))
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield found


def in_backward(halves):
    found = [str(op) for is_backward, ops in halves if is_backward for op in ops]
    assert found
    return {name.split(".")[1] for name in found if name.startswith(("aten.", "prims."))}


@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize("name", CHOICES)
def test_backward_makes_no_choice_again(name, budget, halves):
    model, x = Blocks(CHOICES[name]).bfloat16(), torch.randn(4, 64, 32).bfloat16()
    assert error_of(model, (x,), "eager", budget) < 0.02
    assert not in_backward(halves) & {"eq", "ge", "gt", "le", "argmax", "topk"}


@pytest.mark.inductor
@pytest.mark.parametrize(
    ("name", "budget"),
    [
        ("maximum", None),
        *(slow(n, b) for n in CHOICES for b in (None, "min") if (n, b) != ("maximum", None)),
    ],
)
def test_generated_code_has_eagers_gradients_in_half_precision(name, budget):
    model = Blocks(CHOICES[name], depth=1).bfloat16()
    assert error_of(model, (torch.randn(16, 64, 32).bfloat16(),), "inductor", budget) < 0.02


def test_a_full_precision_threshold_is_left_to_the_planner(halves):
    model = Blocks(lambda h: h * (h > 0.3), depth=1)
    assert error_of(model, (torch.randn(4, 64, 32),), "eager", None) < 1e-5
    assert "gt" in in_backward(halves)


def test_the_rounding_is_reported():
    report = fxpasses.explain(lambda x: x.sin().amax(0), leaves((8, 8), dtype=torch.bfloat16))
    assert "rounded to half precision" in remarks(report, NAME)[0].reason


def written_out(h):
    return (h @ h.mT * 1e3).softmax(-1) @ h


def summed(h):
    return h * (h * 1e3).logsumexp(-1, keepdim=True)


def fused(h):
    heads = h.unflatten(-1, (2, -1)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)


@pytest.mark.parametrize(
    ("inside", "statistic"),
    [
        (written_out, "amax"),
        (summed, "amax"),
        (fused, "attention"),
        (lambda h: h.logcumsumexp(1), "logcumsumexp"),
    ],
)
def test_no_level_repeats_scores_without_their_statistics(inside, statistic, halves):
    model, x = Blocks(inside, depth=1), torch.randn(4, 64, 32)
    # With symbolic sizes every level is compiled.
    backend = fxpasses.Backend(memory_budget="min")
    torch.compile(model, backend=backend, dynamic=True)(x)
    repeating = [ops for is_backward, ops in halves if is_backward and aten.addmm.default in ops]
    scoring = [ops for ops in repeating if any("erf" in str(op) for op in ops)]
    assert scoring
    assert any(statistic in str(op) and "backward" not in str(op) for op in scoring[-1])


@pytest.mark.inductor
@pytest.mark.parametrize("budget", [slow(None), slow("min")])
def test_rebuilt_queries_fit_attentions_saved_sums_in_half_precision(budget):
    def sharp(h):
        return fused(F.rms_norm(h, h.shape[-1:]) * 2.7)

    model, x = Blocks(sharp, depth=1).bfloat16(), torch.randn(4, 256, 32).bfloat16()
    assert error_of(model, (x,), "inductor", budget) < 0.03


@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize(
    "loss",
    [
        lambda logits: logits.logsumexp(1).mean().square(),
        lambda logits: (logits.amax(1) * logits[:, 0]).mean().square(),
    ],
    ids=["softmax", "maximum"],
)
def test_a_loop_that_rounds_its_logits_otherwise_takes_their_maxima_anew(
    loss, budget, device, monkeypatch
):
    def rounded_otherwise(*args, out):
        return matmul(*args, out=out).mul_(1 + 1e-12 * _torch.tracing.in_backward())

    class Head(nn.Linear):
        def forward(self, x):
            return loss(super().forward(x))

    model, matmul = Head(16, 2000, bias=False).double(), torch.mm
    x = 1e13 * torch.randn(256, 16).double()
    tile_from(monkeypatch, device, 2**16)
    assert remarks(fxpasses.explain(model, (x,)), "ChunkCrossEntropy")
    monkeypatch.setattr(torch, "mm", rounded_otherwise)
    assert error_of(model, (x,), "eager", budget) < 1e-9


@pytest.mark.parametrize("inside", [nn.Dropout(0.3), lambda h: h * torch.randn_like(h)])
def test_a_budget_draws_no_number_again_where_a_mask_is_packed_afterwards(
    inside, halves, device, monkeypatch
):
    monkeypatch.setattr(constants_for(torch.device(device)), "packs_masks_as_drawn", False)
    model, x, found = Blocks(inside), torch.randn(4, 64, 32), []
    for budget in ("1GB", "min"):
        compiled = torch.compile(model, backend=fxpasses.Backend(memory_budget=budget))
        torch.manual_seed(1)
        found.append(gradient(compiled, model, x))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-6)
    assert "addmm" in in_backward(halves)
    assert "inductor_random" not in in_backward(halves)


@pytest.mark.parametrize("draws_alike_twice", [True, False])
def test_a_checkpoint_draws_again_only_where_that_gives_the_same_numbers(
    draws_alike_twice, halves, device, monkeypatch
):
    def model(x):
        return checkpoint(lambda x: F.dropout(x.sin()).sin(), x, use_reentrant=False).sum()

    constants = constants_for(torch.device(device))
    monkeypatch.setattr(constants, "draws_alike_twice", draws_alike_twice)
    torch.compile(model, backend=fxpasses.Backend())(*leaves((128, 64))).backward()
    assert ("inductor_random" in in_backward(halves)) == draws_alike_twice
