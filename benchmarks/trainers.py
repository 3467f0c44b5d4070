"""`prepare` on `Trainer` and TRL, beside the same trainers with their own checkpointing."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import datasets
import peft
import transformers as hf
import trl

from tests.integrations.jobs import Run, plain_trainer, text, tokenizer

from .jobs import decoder_sizes
from .measure import MIB, in_new_process, time_ratios
from .table import Table

LENGTHS = 48, 150, 960, 420, 75, 640, 1000, 280, 530, 770
HEADERS = [
    *("Job", "Peer's peak, MiB", "Peak with `min`", "Time with `min`", "Time at the peer's peak"),
    *("Graphs", "First epoch, s", "From the cache, s"),
]


def llama(classes: int, *, lora: bool = True) -> Any:
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**decoder_sizes(256, 6, classes)))
    adapters = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False
    )
    return peft.get_peft_model(model, adapters) if lora else model


def trainer_lora(settings: dict[str, Any]) -> Any:
    return plain_trainer(llama(8000), settings, lengths=LENGTHS)


def trainer_accumulating(settings: dict[str, Any]) -> Any:
    settings = settings | {"gradient_accumulation_steps": 2}
    return plain_trainer(llama(8000, lora=False), settings, lengths=LENGTHS)


def in_trl(name: str, rows: list[dict[str, str]], settings: dict[str, Any]) -> Any:
    given = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer()}
    arguments = getattr(trl, f"{name}Config")(**settings)
    return getattr(trl, f"{name}Trainer")(llama(512), args=arguments, **given)


def sft(settings: dict[str, Any]) -> Any:
    return in_trl("SFT", [{"text": text(length)} for length in LENGTHS], settings)


def dpo(settings: dict[str, Any]) -> Any:
    shares = {"prompt": 0.25, "chosen": 0.3, "rejected": 0.2}
    rows = [{key: text(int(share * n)) for key, share in shares.items()} for n in LENGTHS]
    return in_trl("DPO", rows, settings)


JOBS = {build.__name__: build for build in (trainer_lora, trainer_accumulating, sft, dpo)}


def compare(name: str, rounds: int) -> list[float]:
    """Raises unless the budget holds, and the trainer logs what it would have logged."""

    def trained(budget: int | str) -> tuple[Run, float]:
        start, run = time.perf_counter(), Run(JOBS[name], budget, "inductor")
        run.assert_logs_as(peer, 2e-3)
        return run, time.perf_counter() - start

    def epoch(run: Run) -> None:
        for step in run.steps:
            run.trainer.model.zero_grad()
            step()

    peer = Run(JOBS[name])
    (least, cold), (equal, warm) = trained("min"), trained(peer.peak)
    if equal.peak > peer.peak:
        raise RuntimeError(f"{name} peaks at {equal.peak} under a budget of {peer.peak}")
    share, runs = least.peak / peer.peak, {"peer": peer, "min": least, "equal": equal}
    epochs: dict[str, Callable[[], None]] = {
        k: functools.partial(epoch, v) for k, v in runs.items()
    }
    times = time_ratios(epochs, "peer", rounds)
    return [peer.peak / MIB, share, times["min"], times["equal"], least.graphs, cold, warm]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"unknown jobs {sorted(unknown)}; choose from {', '.join(JOBS)}")
    rows = {name: in_new_process(compare, name, options.rounds) for name in options.jobs or JOBS}
    table = Table("Peaks and times are ratios to the trainer's own checkpointing.", HEADERS)
    for name, row in rows.items():
        digits = (0, 2, 2, 2, 0, 0, 0)
        table.add([f"`{name}`", *(f"{x:.{n}f}" for x, n in zip(row, digits, strict=True))])
    means = [*map(statistics.geometric_mean, zip(*rows.values(), strict=True))][1:4]
    table.add(["Geometric mean", "", *(f"{mean:.2f}" for mean in means)])


if __name__ == "__main__":
    main()
