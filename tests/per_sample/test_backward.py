"""Hooks and checkpoints, against `loss.backward()` on each sample."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fxpasses import UnsafeRewriteError, clipped_grad_sum, per_sample_grads

from ..helpers import remarks
from .reference import assert_exact, clipped, is_batched, squared_error


class Model(nn.Module):
    def __init__(self, body=lambda layer, x: layer(x)):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16).double(), nn.Linear(16, 16).double()
        self.body = body

    def forward(self, x):
        return self.second(self.body(self.first, x))


def batch():
    return torch.randn(3, 16).double(), torch.randn(3).double()


def by_backward(model, loss_fn, x, y):
    rows = []
    for sample, target in zip(x.split(1), y.split(1), strict=True):
        loss_fn(model(sample), target).backward()
        rows.append({name: p.grad for name, p in model.named_parameters()})
        model.zero_grad()
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def reentrant(layer, x):
    return checkpoint(layer, x.detach().requires_grad_(), use_reentrant=True)


BODIES = {
    "first layer": reentrant,
    "also used outside": lambda layer, x: checkpoint(layer, layer(x), use_reentrant=True),
    "nested": lambda layer, x: reentrant(lambda x: reentrant(layer, x).sin(), x),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("name", BODIES)
def test_a_reentrant_checkpoint(name):
    model, (x, y) = Model(BODIES[name]), batch()
    expected = by_backward(model, squared_error, x, y)
    assert_exact(per_sample_grads(model, squared_error, compiler="eager")(x, y), expected)
    total = clipped_grad_sum(model, squared_error, 0.1, compiler="eager")
    assert_exact(total(x, y), clipped(expected, 0.1))
    assert is_batched(total.report) and remarks(total.report, "FactorWeightGradients")


def test_a_checkpoint_leaves_the_grad_of_what_it_closes_over():
    gain = torch.ones(16, requires_grad=True)
    model, (x, y) = Model(lambda layer, x: reentrant(lambda x: layer(x) * gain + bias, x)), batch()
    bias = model.second.bias
    expected = by_backward(model, squared_error, x, y)
    gain.grad, bias.grad = None, torch.ones_like(bias)
    assert_exact(per_sample_grads(model, squared_error, compiler="eager")(x, y), expected)
    assert gain.grad is None and bias.grad.eq(1).all()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_repeats_its_dropout(use_reentrant):
    """What dropout zeroes has a zero gradient in the first bias and in the second weight."""

    def body(layer, x):
        block = nn.Sequential(layer, nn.Dropout(), nn.Tanh())
        return checkpoint(block, x.detach().requires_grad_(), use_reentrant=use_reentrant)

    found = per_sample_grads(Model(body), squared_error, compiler="eager")(*batch())
    assert torch.equal(found["first.bias"] == 0, found["second.weight"][:, 0] == 0)


HOOKS = {
    "mask": lambda m: m.first.weight.register_hook(torch.tril),
    "in place": lambda m: m.second.bias.register_hook(lambda g: (g.mul_(2), None)[1]),
    "not linear": lambda m: m.first.weight.register_hook(lambda g: g.clamp(-0.01, 0.01)),
    "module": lambda m: m.second.register_full_backward_hook(lambda _, g, __: (g[0] * 2,)),
    "module, before": lambda m: m.second.register_full_backward_pre_hook(lambda _, g: (-g[0],)),
}


@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_that_comes_and_goes(name):
    model, (x, y) = Model(), batch()
    weight = model.first.weight

    def loss_fn(output, target):
        return squared_error(output, target) + weight.square().sum()

    function = clipped_grad_sum(model, loss_fn, 0.1, compiler="eager")
    before = function(x, y)
    with HOOKS[name](model):
        assert_exact(function(x, y), clipped(by_backward(model, loss_fn, x, y), 0.1))
    assert_exact(function(x, y), before)
    assert is_batched(function.report)


REFUSED = {
    "'first.bias' has a hook from register_post_accumulate_grad_hook": lambda p: (
        p.register_post_accumulate_grad_hook(lambda p: None)
    ),
    "'first.bias' has a hook from register_multi_grad_hook": lambda p: (
        torch.autograd.graph.register_multi_grad_hook([p], lambda gradients: None)
    ),
    "writes to a tensor that outlives": lambda p: p.register_hook(torch.zeros_like(p).add_),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused_hooks(message):
    model, (x, y) = Model(), batch()
    function = per_sample_grads(model, squared_error, compiler="eager")
    before = function(x, y)
    with REFUSED[message](model.first.bias), pytest.raises(UnsafeRewriteError, match=message):
        function(x, y)
    assert_exact(function(x, y), before)
