"""A derivative inside a step is right, and one through a compiled graph is right or raises."""

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import aot_module, nop
from torch import nn

import fxpasses
from fxpasses import config

from ..helpers import assert_same_step, remarks, tile_from

REFUSAL = "double backward|donated buffers"


def by_autograd(model, x):
    energy = model(x).sum() + x.square().sum()
    return torch.autograd.grad(energy, x, create_graph=True)[0]


INNER = {
    "autograd.grad": by_autograd,
    "func.grad": lambda model, x: torch.func.grad(lambda x: model(x).square().sum())(x),
    "jvp": lambda model, x: sum(torch.func.jvp(model, (x,), (x.cos(),))),
    "vmap": lambda model, x: torch.vmap(lambda x: model(x))(x.view(4, -1, 32)),
}


def blocks():
    return nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(3)))


@pytest.mark.parametrize("name", INNER)
def test_no_cut_falls_inside_a_derivative_and_the_rest_is_still_cut(name, monkeypatch):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.after = blocks(), blocks()

        def forward(self, x):
            return self.after(INNER[name](self.inner, x).reshape(x.shape))

    monkeypatch.setattr(config.WITH_BUDGET, "smallest_segment_bytes", 1)
    monkeypatch.setattr(config, "CROSSINGS_THAT_PAY", 0)
    model, backend = Model().double(), fxpasses.Backend(compiler="eager", memory_budget="min")
    x = torch.randn(256, 32, dtype=torch.float64, requires_grad=True)
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        assert_same_step(torch.compile(model, backend=backend, fullgraph=True), model, (x,), 1e-8)
    assert remarks(backend.report, "CutIntoSegments")


def returned(hidden, weight, labels):
    logits = F.linear(hidden, weight)
    return F.cross_entropy(logits, labels), logits


@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize("count", [1, 2], ids=["loss", "loss and logits"])
def test_a_second_derivative_raises_whichever_input_it_is_asked_of(
    count, budget, device, monkeypatch
):
    tile_from(monkeypatch, device, 2**16)
    body, head = nn.Linear(16, 16), nn.Linear(16, 2000, bias=False)
    backend = fxpasses.Backend(compiler="eager", memory_budget=budget)
    inner = torch.compile(lambda *args: returned(*args)[:count], backend=backend)
    loss, *_ = inner(body(torch.randn(256, 16)), head.weight, torch.randint(2000, (256,)))
    assert remarks(backend.report, "ChunkCrossEntropy")
    with pytest.raises(RuntimeError, match=REFUSAL):
        (slope,) = torch.autograd.grad(loss, head.weight, create_graph=True)
        torch.autograd.grad(slope.square().sum() + body.weight.sum(), body.weight)


def test_it_raises_through_an_input_that_the_graph_wrote_to():
    def scale(x, weight):
        x.add_((weight.exp() + 1).sin())

    weight = nn.Parameter(torch.randn(8))
    x = torch.zeros(8, requires_grad=True).clone()
    torch.compile(scale, backend=fxpasses.Backend(compiler="eager"))(x, weight)
    with pytest.raises(RuntimeError, match=REFUSAL):
        (slope,) = torch.autograd.grad(x.sum(), weight, create_graph=True)
        torch.autograd.grad(slope.sum() + weight.sum(), weight)


def test_a_first_derivative_with_create_graph_is_right():
    model, x = blocks(), torch.randn(8, 32)
    compiled = torch.compile(model, backend=fxpasses.Backend(compiler="eager"))
    found = [
        torch.autograd.grad(each(x).sum(), [*model.parameters()], create_graph=True)
        for each in (compiled, model)
    ]
    torch.testing.assert_close(*found)


def test_it_raises_with_the_partition_function_alone():
    model = blocks()
    loss = aot_module(model, nop, partition_fn=fxpasses.partition)(torch.randn(8, 32)).sum()
    with pytest.raises(RuntimeError, match=f"{REFUSAL}|does not require grad"):
        (slope,) = torch.autograd.grad(loss, model[0][0].weight, create_graph=True)
        slope.sum().backward()
