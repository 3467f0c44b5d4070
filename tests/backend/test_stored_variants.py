"""A budget's options and their code, from AOTAutograd's cache."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import fxpasses
from fxpasses import _torch
from fxpasses.planning import strategies

from .test_budget import WIDTH, Block, Deep, assert_close, measured, small_segments  # noqa: F401

pytestmark = pytest.mark.inductor


def started(model, budget):
    """As in a new process."""
    torch.compiler.reset()
    return torch.compile(model, backend="fxpasses", dynamic=True, options={"memory_budget": budget})


def refusal(model, x):
    with pytest.raises(fxpasses.MemoryBudgetError) as refused:
        started(model, "1B")(x)
    return refused.value


def test_a_second_start_plans_nothing_and_runs_the_same(empty_cache, monkeypatch):
    model = Deep(lambda: Block(nn.Dropout), depth=8)
    x, longer = (
        torch.randn(1500, WIDTH, requires_grad=True),
        torch.randn(2000, WIDTH, requires_grad=True),
    )
    cold = started(model, "min")
    expected = [measured(cold, model, each) for each in (x, longer)]
    assert empty_cache["autograd_cache_saved"]

    with monkeypatch.context() as patches:
        patches.setattr(strategies, "_priced", None)
        warm = started(model, "min")
        x.grad = longer.grad = None
        assert_close([measured(warm, model, each) for each in (x, longer)], expected)
        x.grad = None
        model.zero_grad()
        error = refusal(model, x)
    assert expected[0][0] <= error.least_bytes < 1.2 * expected[0][0]
    assert re.search(r"float32\[1500, \d+\], in use, test_budget.py:", str(error))

    for entry in (Path(_torch.cache_dir()) / "aotautograd").glob("*/*"):
        entry.write_bytes(entry.read_bytes()[:999])
    assert_close(measured(started(model, "min"), model, x)[1], expected[0][1])
