"""What the examples on DistilGPT-2 share: the model, its text, and measuring a trainer."""

import argparse
import contextlib
import pydoc_data.topics
import random
import statistics
import time
from collections.abc import Iterator

import peft
import torch
import transformers as hf
from peak import DEVICE, peak_mib_of_block

MODEL = "distilbert/distilgpt2"


def parse_options(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--memory-budget", default="auto", help='or "min", or a size')
    parser.add_argument("--compiler", default="inductor", choices=["inductor", "eager"])
    parser.add_argument("--length", type=int, default=512, help="tokens in the longest sequence")
    parser.add_argument("--layers", type=int, default=6, help="keep only the first few")
    parser.add_argument("--steps", type=int, default=5, help="at least 3")
    return parser.parse_args()


def pretrained_model(layers: int) -> torch.nn.Module:
    """Dropout is off, so that two runs have the same losses."""
    hf.set_seed(0)
    model = hf.AutoModelForCausalLM.from_pretrained(
        MODEL, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0
    )
    del model.transformer.h[layers:]
    return model


def lora_model(layers: int) -> torch.nn.Module:
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(pretrained_model(layers), lora)


def tokenizer() -> hf.PreTrainedTokenizerBase:
    return hf.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")


def sequences(length: int) -> list[list[int]]:
    """Python's own help pages, in pieces of equal length."""
    text = "\n".join(pydoc_data.topics.topics.values())[:100_000]
    tokens = tokenizer()(text, verbose=False)["input_ids"]
    return [tokens[start : start + length] for start in range(0, len(tokens) - length, length)]


def ragged_sequences(length: int) -> list[list[int]]:
    """Each has from half to all of `length`, so that no two batches need be as long."""
    lengths = random.Random(0)
    return [row[: lengths.randint(length // 2, length)] for row in sequences(length)]


def settings(options: argparse.Namespace) -> dict[str, object]:
    return {
        "max_steps": options.steps,
        "per_device_train_batch_size": 2,
        "learning_rate": 1e-3,
        "bf16": DEVICE == "cuda",  # Few CPUs are fast in it.
        "dataloader_pin_memory": DEVICE == "cuda",
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": "none",
    }


class Steps:
    """The first step compiles, the second is profiled, and the others are timed."""

    def __init__(self) -> None:
        self.peak, self.seconds, self.losses = 0.0, [], []

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        start = time.perf_counter()
        with peak_mib_of_block() if len(self.seconds) == 1 else contextlib.nullcontext() as peak:
            yield
            if DEVICE == "cuda":
                torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - start)
        self.peak = peak() if peak else self.peak

    def show(self, name: str) -> None:
        step = statistics.median(self.seconds[2:])
        losses = (f"{loss:.4f}" for loss in self.losses)
        print(f"{name:9} peak {self.peak:6.1f} MiB, step {step:.2f} s, losses", *losses)


def train_and_print(name: str, trainer: hf.Trainer) -> None:
    step, steps = trainer.training_step, Steps()

    def measured(*args: object) -> torch.Tensor:
        with steps.measuring():
            steps.losses.append(step(*args))
        return steps.losses[-1]

    trainer.training_step = measured
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train()
    steps.show(name)
