"""A setting is followed wherever it lives, with a bounded number of graphs."""

import enum
import functools
import itertools
import os
import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxpasses import config, per_sample_grads

from .reference import assert_exact, is_batched, loop, squared_error

SCALE = 1.0


class Level(enum.Enum):
    LOW, HIGH = 1.0, 3.0


class Scaled(nn.Module):
    gain = 1.0

    def __init__(self, read=lambda self: 1.0):
        super().__init__()
        self.linear, self.read, self.activation = nn.Linear(4, 4).double(), read, torch.tanh
        self.table, self.config = {"a": [{"b": 1.0}]}, SimpleNamespace(scale=1.0)
        self._scale, self.level, self.scalar = 1.0, Level.LOW, np.float32(1)
        self.array, self.tensors = np.ones(4), [torch.ones(4)]

    def forward(self, x):
        return self.activation(self.linear(x) * self.read(self))


class Follower:
    def __init__(self, model, loss_fn=squared_error, compiler="eager"):
        self.model, self.loss_fn = model, loss_fn
        self.batch = torch.randn(3, 4).double(), torch.randn(3).double()
        self.function = per_sample_grads(model, loss_fn, chunk_size=2, compiler=compiler)
        self.report = self.function.report

    def check(self):
        found = self.function(*self.batch)
        assert_exact(found, loop(self.model, self.loss_fn, *self.batch)[0])
        return found


# How the model reads a setting, and how `monkeypatch` changes it.
SETTINGS = {
    "nested": (lambda m: m.table["a"][0]["b"], lambda m, p: p.setitem(m.table["a"][0], "b", 3.0)),
    "config": (lambda m: m.config.scale, lambda m, p: p.setattr(m.config, "scale", 3.0)),
    "underscore": (lambda m: m._scale, lambda m, p: p.setattr(m, "_scale", 3.0)),
    "class": (lambda m: m.gain, lambda m, p: p.setattr(Scaled, "gain", 3.0)),
    "global": (lambda m: SCALE, lambda m, p: p.setattr(sys.modules[__name__], "SCALE", 3.0)),
    "environment": (lambda m: float(os.getenv("GAIN", "1")), lambda m, p: p.setenv("GAIN", "3")),
    "enum": (lambda m: m.level.value, lambda m, p: p.setattr(m, "level", Level.HIGH)),
    "numpy scalar": (lambda m: m.scalar, lambda m, p: p.setattr(m, "scalar", np.float32(3))),
    "shared array": (lambda m: torch.from_numpy(m.array), lambda m, p: m.array.fill(3)),
    "copied array": (lambda m: torch.tensor(m.array), lambda m, p: m.array.fill(3)),
    "cast array": (
        lambda m: torch.as_tensor(m.array, dtype=torch.float32),
        lambda m, p: m.array.fill(3),
    ),
    "activation": (lambda m: 1.0, lambda m, p: p.setattr(m, "activation", F.silu)),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_of_the_model(name, monkeypatch):
    read, change = SETTINGS[name]
    follower = Follower(Scaled(read))
    if "array" in name and follower.batch[0].device.type != "cpu":
        pytest.skip("NumPy's memory is on the CPU")
    before = follower.check()
    change(follower.model, monkeypatch)
    assert not torch.equal(before["linear.bias"], follower.check()["linear.bias"])
    follower.check()
    assert len(follower.report.graphs) == 2 and is_batched(follower.report)


@pytest.mark.parametrize("kind", ["closure", "partial", "method", "object"])
def test_a_setting_of_the_loss(kind):
    class Loss:
        weight = 1.0

        def __call__(self, output, target):
            return squared_error(output, target) * self.weight

    loss = Loss()
    kinds = {
        "closure": lambda output, target: loss(output, target),
        "partial": functools.partial(Loss.__call__, loss),
        "method": loss.__call__,
        "object": loss,
    }
    follower = Follower(Scaled(), kinds[kind])
    for loss.weight in (1.0, 3.0, 1.0):
        follower.check()
    assert len(follower.report.graphs) == 2


def test_a_setting_that_only_backward_reads():
    settings = {}

    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: -settings["strength"] * gradient)

    follower = Follower(Scaled())
    follower.model.activation = Reverse.apply
    for settings["strength"] in (1.0, 3.0):
        follower.check()


def test_tensors_are_followed_without_a_new_graph(compiler):
    follower = Follower(Scaled(lambda m: m.tensors[0]), compiler=compiler)
    follower.check()
    follower.model.tensors[0].mul_(2)
    follower.check()
    follower.model.tensors[0] = torch.randn(4)
    follower.check()
    assert len(follower.report.graphs) == 1 and is_batched(follower.report)


def test_two_names_for_one_tensor_may_part():
    follower = Follower(Scaled(lambda m: m.tensors[0] + m.tensors[1].sin()))
    tensors = follower.model.tensors
    tensors.append(tensors[0].detach())
    follower.check()
    tensors[1] = torch.randn(4)
    follower.check()


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.tolist])
def test_a_number_taken_from_a_tensor(read):
    follower = Follower(Scaled(lambda m: read(m.tensors[0][0])))
    follower.check()
    follower.model.tensors[0].mul_(2)
    follower.check()


def test_an_array_that_returns_to_earlier_values():
    follower = Follower(Scaled(lambda m: torch.from_numpy(m.array).to(m.linear.bias.device)))
    follower.check()
    follower.model.array.fill(3)
    follower.model.array = np.ones(4)
    follower.check()


def test_a_tensor_computed_from_a_weight_beforehand():
    model = Scaled(lambda m: m.tensors[0])
    follower = Follower(model)
    for _ in range(2):
        model.tensors[0] = model.linear.bias.sin()
        found = follower.function(*follower.batch)
        twin = Scaled(lambda m: m.linear.bias.sin())
        twin.linear = model.linear
        assert_exact(found, loop(twin, squared_error, *follower.batch)[0])
        model.linear.bias.data.add_(1)


def test_peft_adapters():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["linear"], init_lora_weights=False)
    model = peft.get_peft_model(Scaled(), config).double()
    layer = model.base_model.model.linear
    layer.base_layer.bias.requires_grad_()
    follower = Follower(model)
    follower.check()
    layer.set_scale("default", 3.0)
    follower.check()
    layer._disable_adapters = True
    assert not any(g.any() for name, g in follower.check().items() if "lora" in name)


def test_what_is_not_read_makes_no_graph():
    calls = []
    follower = Follower(Scaled(lambda m: calls.append(1) or 1.0))
    for step in range(4):
        follower.model.step, follower.model.history = step, torch.zeros(step)
        follower.check()
    assert len(follower.report.graphs) == 1


def test_a_value_that_keeps_changing_stops_compiling_until_it_settles(monkeypatch):
    monkeypatch.setattr(config, "FREE_GRAPHS", 2)
    follower = Follower(Scaled(lambda m: m._scale))
    for follower.model._scale in range(2, 10):
        follower.check()
    (remark,) = follower.report.remarks
    assert "keep changing" in remark.reason and len(follower.report.graphs) == 3
    follower.check()
    assert len(follower.report.graphs) == 4


@pytest.mark.parametrize("source", ["python", "numpy", "counter"])
def test_a_value_that_differs_at_each_run_is_not_frozen(source):
    random.seed(0)
    np.random.seed(0)
    count = itertools.count(1)
    draws = {"python": random.random, "numpy": np.random.rand, "counter": lambda: 1 / next(count)}
    function = per_sample_grads(Scaled(lambda m: draws[source]()), squared_error, compiler="eager")
    found = function(torch.ones(3, 4).double(), torch.ones(3).double())
    assert len(found["linear.bias"].unique(dim=0)) == 3


def test_constants_in_the_batch():
    class Model(Scaled):
        def forward(self, x, level, step):
            return self.linear(x) * level.value

    model, x, y = Model(), torch.randn(3, 4).double(), torch.randn(3).double()
    function = per_sample_grads(model, squared_error, compiler="eager")
    for step, level in enumerate([*Level, *Level]):
        inputs = x, level, np.int64(step)
        assert_exact(function(inputs, y), loop(model, squared_error, inputs, y)[0])
    assert len(function.report.graphs) == 2


def test_a_write_through_data_to_a_temporary():
    def clamped(x):
        x = x + 1
        x.data.clamp_(max=1)
        return x

    follower = Follower(Scaled())
    follower.model.activation = clamped
    follower.check()
