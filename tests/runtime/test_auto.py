"""`memory_budget="auto"` on a CPU. `tests/cuda` has it under a capped allocator."""

import logging
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fxpasses
from fxpasses import config
from fxpasses.runtime import free_memory
from fxpasses.runtime.budget import auto
from fxpasses.scoped import setting

from ..backend.test_budget import (  # noqa: F401
    Deep,
    assert_close,
    least_of,
    measured,
    rows,
    small_segments,
    within,
)


@pytest.fixture(autouse=True)
def only_on_cpu(device):
    if device != "cpu":
        pytest.skip("it sets what a CPU has free")


@pytest.fixture
def leave(monkeypatch):
    """Sets the memory that is free, all of which a step may use."""
    monkeypatch.setattr(config.CPU, "usable_share", 1)
    monkeypatch.setattr(config.CPU, "reserved_bytes", 0)
    auto.stepped_optimizers.clear()
    return lambda nbytes: monkeypatch.setattr(auto, "free_bytes", lambda device: nbytes)


def test_each_step_takes_what_is_free_then_and_one_line_is_logged(leave, caplog):
    model, x = Deep(depth=6), rows()
    least, expected = least_of(model, x), measured(model, model, x)[1]
    compiled, peaks = within("auto", model), []
    with caplog.at_level(logging.INFO):
        for free in (100 * least, int(1.02 * least), 3 * least):
            leave(free)
            peak, gradients = measured(compiled, model, x)
            assert peak <= free
            assert_close(gradients, expected)
            peaks.append(peak)
    assert peaks[1] < peaks[2] < peaks[0]
    (line,) = (record.message for record in caplog.records if record.name == "fxpasses.auto")
    assert "at 1.00 of the time" in line


def test_a_refusal_names_the_least_and_a_batch_that_then_fits(leave):
    model, x = Deep(), rows(8192)
    least = least_of(model, x)
    leave(least // 3)
    with pytest.raises(fxpasses.MemoryBudgetError, match="out of memory") as refused:
        within("auto", model)(x)
    error = refused.value
    assert isinstance(error, torch.OutOfMemoryError)
    assert error.least_bytes == least
    assert f"About {error.largest_batch} of this length" in str(error)
    assert 0.7 * 8192 / 3 < error.largest_batch < 8192 / 3
    assert measured(within("auto", model), model, x[: error.largest_batch])[0] <= least // 3


@pytest.mark.slow
def test_state_that_is_certain_to_come_is_refused_on_the_first_step_and_a_guess_is_not(leave):
    model, x = Deep(), rows(64)
    weights = sum(weight.nbytes for weight in model.parameters())
    leave(least_of(model, x) + weights)
    compiled = within("auto", model)
    measured(compiled, model, x)
    with setting(auto.upcoming_optimizers, [torch.optim.SGD(model.parameters())]):
        measured(compiled, model, x)
    adam = torch.optim.AdamW(model.parameters())
    with setting(auto.upcoming_optimizers, [adam]):
        with pytest.raises(fxpasses.MemoryBudgetError):
            measured(compiled, model, x)
        model(x).backward()
        adam.step()  # Its state is now among what has been measured.
        measured(compiled, model, x)


def test_gradients_that_are_cleared_after_forward_leave_their_room(leave):
    model, x = Deep(depth=12), rows(8)
    without = least_of(model, x)
    model(x).backward()
    torch.optim.SGD(model.parameters()).step()
    leave(without // 2)
    loss = within("auto", model)(x)
    model.zero_grad()
    loss.backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_explain_takes_it_too_but_not_on_the_meta_device(leave):
    leave(2**30)
    assert "Budget 1020.0 MiB: fits" in str(
        fxpasses.explain(Deep(), (rows(),), memory_budget="AUTO")
    )
    with pytest.raises(fxpasses.FxPassesError, match="free on the meta device"):
        free_memory.free_bytes(torch.device("meta"))


@pytest.mark.parametrize(
    ("membership", "folder", "names"),
    [
        ("0::/pod/job", "", ["memory.max", "memory.current", "inactive_file"]),
        (
            "3:cpu:/\n4:memory:/pod/job",
            "memory",
            ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"],
        ),
    ],
)
def test_a_containers_limit_is_shared_by_its_ranks(
    membership, folder, names, tmp_path, monkeypatch
):
    (pod := tmp_path / folder / "pod").joinpath("job").mkdir(parents=True)
    (tmp_path / "cgroup").write_text(membership)
    (pod / "job" / "memory.max").write_text("max\n")
    (pod / names[0]).write_text("10000\n")
    (pod / names[1]).write_text("7000\n")
    (pod / "memory.stat").write_text(f"anon 1\n{names[2]} 1000\n")
    monkeypatch.setattr(free_memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(free_memory, "MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert free_memory.free_bytes(torch.device("cpu")) == 2000


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
@pytest.mark.slow
def test_a_loop_that_runs_out_under_a_limit_trains_within_it():
    script = Path(__file__).with_name("under_a_limit.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.stdout.split() == ["out", "trained", "refused"], done.stderr
    assert done.stderr.count('memory_budget="auto" chose') == 1
