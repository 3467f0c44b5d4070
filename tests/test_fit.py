"""`fxpasses fit`."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.measure import peak_of
from fxpasses.cli import main
from fxpasses.fit import largest
from fxpasses.fit.model import Job, build
from fxpasses.fit.peaks import checkpointed_peak

from .integrations.jobs import hf, llama


@pytest.fixture
def folder(tmp_path, device):
    if device != "cpu":
        pytest.skip("it runs on the meta device")
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
    config = hf.LlamaConfig(
        vocab_size=128256, num_hidden_layers=2, max_position_embeddings=2**17, **sizes
    )
    config.save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.slow
def test_it_counts_what_stays_and_reaches_further_than_checkpointing(folder, capsys):
    assert main(["fit", str(folder), "--card", "24 gb", "--tokens", "8k", "--host", "8GB"]) == 0
    output = capsys.readouterr().out
    assert "Weights take 2.9 GiB, gradients 2.9 GiB and the optimizer's state 5.7 GiB" in output
    assert re.search(r"1 x 8,192 tokens fit +yes +no", output)
    ours, theirs = re.search(r"at batch 1 +([\d,]+) +([\d,]+)", output.replace(",", "")).groups()
    assert int(theirs) < 8192 < int(ours)
    assert re.search(r"Largest batch at 8,192 tokens +[1-9]\d* +none", output)


def test_checkpointings_peak_is_the_allocators(folder):
    real = llama(8000, 2, hidden_size=128).train()
    real.config.save_pretrained(folder)
    model, _ = build(Job(str(folder / "config.json"), 512, dtype="float32"))
    real.activation_checkpointing_enable()
    tokens = torch.randint(8000, (2, 512))
    expected = peak_of(lambda: real(tokens, labels=tokens).loss.backward())
    assert checkpointed_peak(model, 2, 512) == pytest.approx(expected, rel=0.05)


@given(st.integers(0, 10**6), st.integers(0, 99), st.integers(0, 9), st.integers(1, 10**7))
def test_the_search_finds_the_largest_size_that_fits(floor, slope, curve, room):
    def peak(size):
        return max(floor, slope * size + curve * size**2)

    assert largest(peak, room, 30, 999) == max(n for n in range(1000) if not n or peak(n) <= room)


@pytest.mark.parametrize(
    "options",
    [
        "--card 24",
        "--card min",
        "--card 1GB --tokens 0",
        "--card 1GB --host 64",
        "--card 1GB --lora 1,5",
    ],
)
def test_a_bad_option_is_named(options, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["fit", "any", *options.split()])
    assert f"{options.split()[-2]}: '{options.split()[-1]}' is no" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "cannot size"),
        ("[1]", "cannot size"),
        ('{"model_type": "unheard"}', "cannot size"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "cannot size"),
        ('{"model_type": "vit"}', "only causal language models"),
    ],
)
def test_a_bad_config_gets_one_line(content, cause, folder, capsys):
    (folder / "config.json").write_text(content)
    assert main(["fit", str(folder), "--card", "24GB"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_path_that_is_missing_is_not_taken_for_a_name(tmp_path, capsys):
    assert main(["fit", str(tmp_path / "gone"), "--card", "24GB"]) == 1
    assert "gone: cannot size: there is no such file" in capsys.readouterr().err
