"""A fixed slice of each sweep: the operators that once failed, and a few of every kind."""

import random

import pytest

from ..helpers import slow
from . import programs, samples, stretches, views
from .once_wrong import ONCE_WRONG

OPERATORS = ["stft", "zeros_like", "index_select", "matrix_exp", "nn.functional.batch_norm"]
OPERATORS += ["view_as_complex", "roll", "nn.functional.max_pool2d", "linalg.qr", "tril"]
REWRITTEN = ["nn.Conv3d", "nn.ConvTranspose1d", "nn.MaxPool2d", "nn.AvgPool3d", "nn.GroupNorm"]
REWRITTEN += ["abs", "topk", "clamp", "nn.functional.max_pool3d", "nn.functional.dropout"]


@pytest.mark.slow
def test_a_view_after_each_operator(device):
    if device != "cpu":
        pytest.skip("the sweep samples on the CPU")
    verdicts = dict(views.sweep(OPERATORS, "eager"))
    assert {name: v for name, v in verdicts.items() if v.startswith(("FAILED", "refused"))} == {}
    assert sum(verdict.startswith("right") for verdict in verdicts.values()) >= 20


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.slow
def test_pytorchs_own_samples(seed, device):
    if device != "cpu":
        pytest.skip("the sweep samples on the CPU")
    names = [name.split()[1] for name, _ in samples.subjects([])]
    chosen = random.Random(seed).sample(names, 12) + REWRITTEN[seed::2]
    verdicts = dict(samples.sweep(chosen, "eager", samples=2))
    assert {name: v for name, v in verdicts.items() if v.startswith("FAILED")} == {}
    assert samples.ONLY_THROUGH_INDUCTOR not in verdicts.values()
    assert list(verdicts.values()).count("right, rewritten") >= 8


@pytest.mark.parametrize("seeds", [range(6), slow(range(6, 30))])
def test_random_programs_that_write(seeds, device):
    if device != "cpu":
        pytest.skip("the programs write through NumPy")
    verdicts = dict(programs.sweep(seeds, "eager"))
    assert {seed: v for seed, v in verdicts.items() if v.startswith("FAILED")} == {}
    assert sum(verdict.startswith("right") for verdict in verdicts.values()) >= 1


@pytest.mark.parametrize("name", ONCE_WRONG)
def test_programs_that_were_once_wrong(name, device):
    if device != "cpu":
        pytest.skip("the programs write through NumPy")
    with programs.small_thresholds():
        assert programs.verdict(ONCE_WRONG[name], "eager").startswith(("right", "a second"))


@pytest.mark.parametrize("seeds", [range(12), slow(range(12, 80))])
def test_random_stretches_along_random_axes(seeds, device):
    if device != "cpu":
        pytest.skip("the sweep sets the CPU's thresholds")
    verdicts = dict(stretches.sweep(seeds, "eager"))
    assert {seed: v for seed, v in verdicts.items() if v.startswith("FAILED")} == {}
    assert list(verdicts.values()).count("right, in tiles") >= len(seeds) // 2
