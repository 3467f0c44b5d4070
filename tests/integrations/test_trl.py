"""`prepare` on TRL's trainers, beside the same trainers with their own checkpointing."""

import pytest

import fxpasses
from fxpasses.integrations.trl import narrowing_tiles

from ..helpers import slow
from .jobs import LENGTHS, Run, hf, llama, text, tokenizer, with_lora

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")


def trainer(name, model, rows, settings, **more):
    config, data = getattr(trl, f"{name}Config")(**settings), datasets.Dataset.from_list(rows)
    kind = getattr(trl, f"{name}Trainer")
    return kind(model, args=config, train_dataset=data, processing_class=tokenizer(), **more)


def pairs():
    return [{"prompt": text(3), "chosen": text(n), "rejected": text(n // 2)} for n in LENGTHS]


def sft(settings):
    return trainer("SFT", llama(1000), [{"text": text(length)} for length in LENGTHS], settings)


def dpo(settings):
    return trainer("DPO", with_lora(llama(1000, 12)), pairs(), settings)


def kto(settings):
    rows = [{"prompt": text(3), "completion": text(n), "label": n % 3 > 0} for n in LENGTHS]
    return trainer("KTO", with_lora(llama(1000)), rows, settings)


def grpo(settings):
    def reward(completions, **_):
        return [float(len(each)) for each in completions]

    rows = [{"prompt": text(length)} for length in LENGTHS[:3]]
    settings |= {"num_generations": 2, "max_completion_length": 6, "beta": 0.1}
    return trainer("GRPO", with_lora(llama()), rows, settings, reward_funcs=reward)


def reward(settings):
    model = llama(layers=4, kind=hf.LlamaForSequenceClassification, num_labels=1)
    return trainer("Reward", model, pairs(), settings)


@pytest.mark.parametrize("build", [sft, slow(kto), slow(grpo), slow(reward)])
def test_it_logs_the_same_metrics_and_peaks_lower(build):
    peer, ours = Run(build), Run(build, "min")
    ours.assert_logs_as(peer)
    assert 1 <= ours.graphs <= 3
    if build is not grpo:  # Its steps generate, and so cannot be run again.
        assert ours.peak < (1 if build is reward else 0.3) * peer.peak


@pytest.mark.slow
def test_a_tight_budget_holds_over_trls_head_and_its_reference_pass():
    budget = int(1.5 * Run(dpo, "min").peak)
    ours = Run(dpo, budget)
    ours.assert_logs_as(Run(dpo))
    assert ours.peak <= budget < Run(dpo, "1GB").peak


def test_trls_head_is_left_as_it_was_outside_a_step():
    head = pytest.importorskip("trl.kernels").ChunkedLogProbFunction
    with narrowing_tiles():
        assert "apply" in vars(head)
        with pytest.raises(fxpasses.FxPassesError, match="does not support trl"):
            head.apply(None)
    assert "apply" not in vars(head)
