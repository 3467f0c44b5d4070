"""`prepare` on two gloo ranks. `two_ranks.py` holds the checks."""

from pathlib import Path

import pytest

from ..helpers import torchrun

pytest.importorskip("peft")


@pytest.mark.slow
def test_two_ranks_have_the_gradients_of_one_process(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    names = "trainer_ddp", "trainer_ddp_lora", "accelerate_ddp", "fsdp2"
    output = torchrun(Path(__file__).with_name("two_ranks.py"), *names)
    assert output.count("passed") == 2 * len(names)
