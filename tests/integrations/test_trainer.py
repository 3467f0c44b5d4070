"""`prepare` on transformers' `Trainer`, beside the same trainer with its own checkpointing."""

import functools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fxpasses
from benchmarks.measure import peak_of

from ..helpers import slow
from .jobs import LENGTHS, Run, arguments, gpt2, graphs, hf, llama, plain_trainer, with_lora

CLASSES = 8000
LOGITS = 2 * max(LENGTHS) * CLASSES * 4


class OwnLoss(hf.Trainer):
    """It weighs the classes."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")[:, 1:]
        outputs = model(**inputs)
        weights = torch.linspace(1, 2, CLASSES)
        loss = F.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels.flatten(), weights)
        assert inputs.input_ids.ndim == 2  # The tokenizer's batch keeps its type.
        return (loss, outputs) if return_outputs else loss


class Logging(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss = model(**inputs).loss
        self.log({"own": loss.item(), "step": self.state.global_step})
        return loss


class Counting(hf.Trainer):
    """Each call reads a state that Dynamo has not seen before."""

    name = ""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.name += "x"
        return model(**inputs).loss * len(self.name)


def summed(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1].flatten(0, 1)
    return F.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum") / num_items_in_batch


def stock(settings):
    return plain_trainer(llama(CLASSES), settings)


def downloaded(settings):
    return plain_trainer(gpt2(CLASSES), settings)


def own_loss(settings):
    return plain_trainer(with_lora(llama(CLASSES)), settings, OwnLoss)


def logging(settings):
    return plain_trainer(llama(CLASSES), settings, Logging)


def loss_function(settings):
    return plain_trainer(llama(CLASSES), settings, compute_loss_func=summed)


def checkpointed_by_hand(settings):
    model = llama(CLASSES)
    model.activation_checkpointing_enable()
    return plain_trainer(with_lora(model), settings)


def from_model_init(settings):
    return plain_trainer(None, settings, model_init=lambda: llama(CLASSES))


@pytest.mark.parametrize(
    ("build", "changes"),
    [
        (own_loss, {}),
        slow(stock, {"gradient_accumulation_steps": 2}),
        slow(stock, {"label_smoothing_factor": 0.1}),
        slow(stock, {"bf16": True}),
        slow(logging, {}),
        slow(loss_function, {}),
        slow(checkpointed_by_hand, {}),
        slow(from_model_init, {}),
    ],
)
def test_one_graph_serves_every_length_and_holds_no_logits(build, changes, compiler):
    peer, ours = Run(build, **changes), Run(build, "min", compiler, **changes)
    ours.assert_logs_as(peer, 2e-2 if "bf16" in changes else 1e-3)
    assert ours.graphs == 1
    assert ours.peak < LOGITS < peer.peak


@pytest.mark.slow
def test_evaluating_generating_saving_and_resuming_stay_as_they_were():
    saving = {"save_strategy": "steps", "save_steps": 2}
    peer, ours = Run(downloaded, **saving), Run(downloaded, "auto", **saving)
    ours.assert_logs_as(peer)
    assert ours.graphs == 1

    before, prompt = graphs(), torch.tensor([[5, 6, 7]])
    theirs, mine = (run.trainer for run in (peer, ours))
    assert mine.evaluate()["eval_loss"] == pytest.approx(theirs.evaluate()["eval_loss"], rel=1e-4)
    assert peak_of(mine.evaluate) <= peak_of(theirs.evaluate)
    generated = [each.model.generate(prompt, max_new_tokens=4) for each in (theirs, mine)]
    assert torch.equal(*generated)
    assert graphs() == before

    saved = [Path(run.folder.name) / "checkpoint-2" for run in (peer, ours)]
    assert len({frozenset(path.name for path in folder.iterdir()) for folder in saved}) == 1
    assert len({(folder / "config.json").read_text() for folder in saved}) == 1
    assert list(mine.model.state_dict()) == list(theirs.model.state_dict())
    last = {name: value.clone() for name, value in mine.model.state_dict().items()}
    fxpasses.prepare(mine, compiler="eager").train(resume_from_checkpoint=str(saved[1]))
    torch.testing.assert_close(mine.model.state_dict(), last)
    assert graphs() == before


@pytest.mark.slow
def test_an_epoch_takes_at_most_three_graphs_whatever_its_order(compiler):
    lengths = 3, 2, 2500, 40, 64, 64, 2, 2, 900  # The last batch has one row.
    build = lambda settings: plain_trainer(llama(layers=3), settings, lengths=lengths)  # noqa: E731
    ours = Run(build, "min", compiler)
    ours.assert_logs_as(Run(build))
    assert ours.graphs <= 3


@pytest.mark.slow
def test_a_tiny_first_batch_leaves_a_large_one_its_lowest_plan():
    def peak(lengths):
        model = functools.partial(llama, 4000, 4, intermediate_size=1024)
        return Run(lambda settings: plain_trainer(model(), settings, lengths=lengths), "min").peak

    assert peak([3, 2, 1500, 1500]) <= 1.02 * peak([1500, 1500])


@pytest.mark.slow
def test_a_loss_that_keeps_changing_stops_being_compiled():
    def build(settings):
        return plain_trainer(llama(), settings, Counting, lengths=[8] * 16)

    ours = Run(build, "min")
    ours.assert_logs_as(Run(build))
    assert ours.graphs <= 3


def test_what_is_not_supported_is_named(tmp_path, monkeypatch):
    trainer = stock(arguments(tmp_path))
    with pytest.raises(fxpasses.FxPassesError, match="unit is probably missing"):
        fxpasses.prepare(trainer, 8)
    with pytest.raises(fxpasses.FxPassesError, match="not the class Trainer"):
        fxpasses.prepare(hf.Trainer)
    trainer.args.torch_compile = True
    with pytest.raises(fxpasses.FxPassesError, match="torch_compile=True"):
        fxpasses.prepare(trainer)
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    with pytest.raises(fxpasses.FxPassesError, match=r"transformers 4\.57\.1; it needs 5"):
        fxpasses.prepare(trainer)
    assert trainer.args.activation_checkpointing
    assert "compute_loss" not in vars(trainer)
