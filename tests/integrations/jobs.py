"""Small jobs in the trainers that people use, and a run that records what they did."""

import functools
import tempfile

import pytest
import torch
from torch._dynamo.utils import counters

import fxpasses
from benchmarks.measure import peak_of

hf, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

WORDS = 64
LENGTHS = 6, 4, 300, 120, 30, 200


def tokenizer():
    import tokenizers

    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(WORDS)}, unk_token="w2")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="w0", eos_token="w1")


def text(length):
    return "".join(f" w{i}" for i in torch.randint(3, WORDS, (length,)).tolist())


def llama(classes=WORDS, layers=1, kind=hf.LlamaForCausalLM, **more):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 96,
        "num_attention_heads": 2,
        "pad_token_id": 0,
    }
    return kind(hf.LlamaConfig(num_hidden_layers=layers, vocab_size=classes, **sizes | more))


def gpt2(classes):
    """It has a cache and no type of loss, as when it is downloaded."""
    dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    sizes = {"n_embd": 32, "n_head": 2, "n_layer": 1, "bos_token_id": 1, "eos_token_id": 1}
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=classes, **sizes, **dropout))


def with_lora(model):
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False
    )
    return peft.get_peft_model(model, lora)


def plain_trainer(model, settings, kind=hf.Trainer, lengths=LENGTHS, **more):
    words = tokenizer()
    data = [words(text(length)) for length in lengths]
    collator = hf.DataCollatorForLanguageModeling(words, mlm=False)
    return kind(model, hf.TrainingArguments(**settings), collator, data, data, **more)


def arguments(folder, **changes):
    return {
        "output_dir": str(folder),
        "per_device_train_batch_size": 2,
        "train_sampling_strategy": "sequential",
        "num_train_epochs": 1,
        "activation_checkpointing": True,
        "learning_rate": 1e-3,
        "bf16": False,
        "use_cpu": True,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": "none",
    } | changes


def graphs():
    return counters["stats"]["unique_graphs"]


class Run:
    """An epoch of `build(settings)`. Without a budget it is the trainer as it comes."""

    def __init__(self, build, budget=None, compiler="eager", **changes):
        hf.set_seed(0)
        self.folder = tempfile.TemporaryDirectory()
        self.trainer = trainer = build(arguments(self.folder.name, **changes))
        if budget is not None:
            assert fxpasses.prepare(trainer, budget, compiler=compiler) is trainer
        step, self.steps = trainer.training_step, []

        def recorded(model, inputs, *args):
            self.steps.append(lambda: step(model, inputs.copy(), *args))
            return self.steps[-1]()

        trainer.training_step, before = recorded, graphs()
        trainer.train()
        self.graphs = graphs() - before
        self.logs = [
            {key: value for key, value in entry.items() if not key.endswith(("time", "second"))}
            for entry in trainer.state.log_history[:-1]
        ]

    @functools.cached_property
    def peak(self):
        peaks = []
        for step in self.steps:
            self.trainer.model.zero_grad()
            peaks.append(peak_of(step))
        return max(peaks)

    def assert_logs_as(self, peer, tolerance=1e-3):
        assert self.logs == [pytest.approx(e, rel=tolerance, abs=tolerance) for e in peer.logs]
        assert self.logs
