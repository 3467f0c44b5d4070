"""`prepare` on a plain module, in the user's own loop."""

import copy
import gc
import io
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxpasses
from benchmarks.measure import memory

from ..backend.test_budget import WIDTH, Block, assert_close, small_segments  # noqa: F401
from .jobs import graphs, llama


def network(*last):
    return nn.Sequential(*(Block() for _ in range(6)), *last)


def test_only_calls_with_gradients_are_compiled_and_once_for_all_lengths():
    model = network()
    plain, before = copy.deepcopy(model), graphs()
    assert fxpasses.prepare(model, "min", compiler="eager") is model
    with torch.no_grad():
        model(torch.randn(2, 9, WIDTH))
    assert graphs() == before
    for shape in (2, 3), (5, 700), (3, 3):
        x = torch.randn(*shape, WIDTH)
        fxpasses.prepare(model, "min", compiler="eager")
        for each in (model, plain):
            each(x).square().mean().backward()
    assert graphs() == before + 1
    assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
    assert list(pickle.loads(pickle.dumps(model)).state_dict()) == list(plain.state_dict())


def test_the_budget_leaves_room_for_a_loss_outside_the_model():
    model, x = network(nn.Linear(WIDTH, 300)), torch.randn(4096, WIDTH)
    labels, logits = torch.randint(300, (4096,)), 4096 * 300 * 4
    fxpasses.prepare(model, budget := 5 * logits, compiler="eager")
    for _ in range(2):
        assert memory(lambda: F.cross_entropy(model(x), labels)).peak <= budget


@pytest.mark.slow
def test_a_pretrained_model_keeps_its_cache_for_all_but_training():
    model, tokens = fxpasses.prepare(llama(), compiler="eager"), torch.randint(3, 60, (2, 9))
    assert model.train()(tokens, labels=tokens).cache is None
    assert model.config.use_cache
    with torch.no_grad():
        assert model(tokens).cache is not None


def test_a_terminal_sees_that_a_step_is_compiling(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := io.StringIO())
    terminal.isatty = lambda: True
    fxpasses.prepare(Block(), "min", compiler="eager")(torch.randn(4, WIDTH))
    assert "compiling the training step" in terminal.getvalue()


def test_no_trainer_is_imported():
    code = (
        "import sys, torch, fxpasses; fxpasses.prepare(torch.nn.Linear(1, 1)); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"transformers", "trl", "lightning", "peft"}.isdisjoint(loaded)


@pytest.mark.parametrize("target", [None, "model", torch.sin, nn.Linear])
def test_anything_else_is_refused(target):
    with pytest.raises(fxpasses.FxPassesError, match="prepare takes a Trainer"):
        fxpasses.prepare(target)


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel])
def test_a_wrapper_that_would_bypass_the_budget_is_refused(wrap):
    with pytest.raises(fxpasses.FxPassesError, match="give it the model itself"):
        fxpasses.prepare(wrap(Block()))


def test_a_prepared_model_is_freed():
    model = fxpasses.prepare(Block(), compiler="eager")
    model(torch.randn(2, 4, WIDTH)).sum().backward()
    weight = weakref.ref(model.up.weight)
    del model
    gc.collect()
    assert weight() is None
