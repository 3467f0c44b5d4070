import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from .helpers import slow, torchrun

EXAMPLES = Path(__file__).parents[1] / "examples"


def output_of(name, capsys, *argv):
    with mock.patch.multiple(sys, argv=[name, *argv], path=[str(EXAMPLES), *sys.path]):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "options"),
    [
        slow("train.py", []),
        slow("fine_tune_gpt2.py", ["--compiler=eager", "--layers=1", "--length=512"]),
    ],
)
def test_a_budget_peaks_below_checkpointing_with_its_losses(name, options, capsys):
    lines = output_of(name, capsys, *options).splitlines()
    peer, ours = ([*map(float, line.split()[-4:])] for line in lines[-2:])
    assert ours[0] < peer[0]
    assert ours[2:] == pytest.approx(peer[2:], rel=1e-3)


def test_exported(capsys):
    output = output_of("exported.py", capsys)
    assert "Rewrites: 2 made" in output
    assert "trains on a transposed input" in output


def test_inspect_model(capsys):
    output = output_of("inspect_model.py", capsys)
    assert "Saved for backward: 6.0 MiB -> 192.0 KiB" in output
    assert "inspect_model.py:" in output


@pytest.fixture
def cpu_only(device):
    if device != "cpu":
        pytest.skip("the example chooses its own device")


def shares_saved(output):
    return [int(share) for share in re.findall(r"Saved for backward: .*? \((\d+)%\)", output)]


@pytest.mark.parametrize(
    "name",
    [
        slow("trainer_lora.py"),
        slow("sft_trainer.py"),
        slow("grpo_trainer.py"),
        slow("lightning_module.py"),
    ],
)
def test_a_trainer_peaks_lower_than_with_its_defaults(name, cpu_only, capsys):
    small = ["--compiler", "eager", "--layers", "1", "--length", "64", "--steps", "3"]
    lines = output_of(name, capsys, *small).splitlines()
    defaults, ours = ([*map(float, re.findall(r"-?\d+\.\d+", line))] for line in lines[-2:])
    assert ours[0] < 0.7 * defaults[0]
    assert ours[2:] == pytest.approx(defaults[2:], abs=1e-3)
    assert len(ours) == 5


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
@pytest.mark.slow
def test_a_contrastive_batch_that_eager_cannot_fit(cpu_only):
    options = ["--compiler=eager", "--pairs=8192", "--limit-mib=500", "--steps=2"]
    command = [sys.executable, EXAMPLES / "contrastive.py", *options]
    eager, ours = subprocess.check_output(command, text=True).splitlines()
    assert eager == "eager: out of memory"
    first, last = map(float, re.findall(r"\d+\.\d+", ours))
    assert last < first


@pytest.mark.slow
def test_optimizer_in_backward(cpu_only, capsys):
    lines = output_of("optimizer_in_backward.py", capsys, "--compiler", "eager").splitlines()
    (gradients,), eager, ours = ([*map(float, re.findall(r"\d+\.\d+", n))] for n in lines[-3:])
    assert ours[0] < min(eager[0], gradients)
    assert ours[1:] == pytest.approx(eager[1:], rel=1e-4)
    assert ours[2] < ours[1]


@pytest.mark.slow
def test_distributed(cpu_only):
    shares = shares_saved(torchrun(EXAMPLES / "distributed.py", "--compiler", "eager"))
    assert len(shares) == 3
    assert max(shares) < 80


@pytest.mark.slow
def test_ranks_stay_in_step_under_unequal_budgets(cpu_only):
    budgets = ["--memory-budget", "min", "1GB"]
    output = torchrun(EXAMPLES / "distributed.py", "--compiler", "eager", *budgets)
    assert len(shares_saved(output)) == 3


def test_dp_sgd(cpu_only, capsys):
    output = output_of("dp_sgd.py", capsys, "--compiler", "eager")
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert losses[-1] < losses[0] / 2
