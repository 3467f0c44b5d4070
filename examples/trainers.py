"""What the examples on DistilGPT-2 share: the model, its text, and measuring a trainer."""

import argparse
import pydoc_data.topics
import statistics
import time

import peft
import torch
import transformers as hf
from peak import DEVICE, peak_mib

MODEL = "distilbert/distilgpt2"


def parse_options(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--memory-budget", default="min")
    parser.add_argument("--compiler", default="inductor", choices=["inductor", "eager"])
    parser.add_argument("--length", type=int, default=512, help="tokens in a sequence")
    parser.add_argument("--layers", type=int, default=6, help="keep only the first few")
    parser.add_argument("--steps", type=int, default=5, help="at least 3")
    return parser.parse_args()


def pretrained_model(layers: int) -> torch.nn.Module:
    """Dropout is off, so that two runs have the same losses."""
    hf.set_seed(0)
    model = hf.AutoModelForCausalLM.from_pretrained(
        MODEL, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, use_cache=False
    )
    del model.transformer.h[layers:]
    model.loss_type = "ForCausalLM"  # Left unset, it logs a warning, which breaks the graph.
    return model


def lora_model(layers: int) -> torch.nn.Module:
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(pretrained_model(layers), lora)


def sequences(length: int) -> list[list[int]]:
    """Python's own help pages, in pieces of equal length."""
    text = "\n".join(pydoc_data.topics.topics.values())[:100_000]
    tokens = hf.AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"]
    return [tokens[start : start + length] for start in range(0, len(tokens) - length, length)]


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


def train_and_print(name: str, trainer: hf.Trainer) -> None:
    """The first step compiles, the second is profiled, and the others are timed."""
    step, peaks, seconds, losses = trainer.training_step, [], [], []

    def measured(*args: object) -> torch.Tensor:
        def run() -> None:
            losses.append(step(*args).cpu())  # The copy waits for a GPU.

        start = time.perf_counter()
        if len(losses) == 1:
            peaks.append(peak_mib(run))
        else:
            run()
        seconds.append(time.perf_counter() - start)
        return losses[-1].to(trainer.args.device)

    trainer.training_step = measured
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train()
    print(
        f"{name:9} peak {peaks[0]:6.1f} MiB, step {statistics.median(seconds[2:]):.2f} s, losses",
        *(f"{loss:.4f}" for loss in losses),
    )
