"""The longest row on which Llama 8B trains with LoRA. Run it through scripts/simulate-cuda."""

import argparse
import bisect
import contextlib
import gc
from collections.abc import Callable
from typing import Any

import peft
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fxpasses
from fxpasses import config

from .measure import in_new_process, progress
from .real_workloads import Size, llama_model
from .table import Table

CARDS = {"24": 24 * 2**30, "80": 79 * 2**30}  # What each gives a process.
HOSTS = {"24": "64GiB", "80": "160GiB"}
LONGEST = {"24": 2**17, "80": 2**19}  # That is tried.
LENGTHS = range(1024, 2**19 + 1, 1024)
LOSS_TILE = 1024
HEADERS = ["Card", "Way", "Tokens", "Reserved, GiB", "Offloaded, GiB", "Estimated time"]

Loss = Callable[[torch.Tensor], torch.Tensor]


class Training:
    """Rank 32 on every linear layer of the blocks, a bfloat16 base, and AdamW."""

    def __init__(self, card: str) -> None:
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(
            (CARDS[card] - config.CUDA_CONTEXT_BYTES) / total
        )
        lora = peft.LoraConfig(r=32, target_modules="all-linear", init_lora_weights=False)
        torch.set_default_dtype(torch.bfloat16)
        with torch.device("cuda"):
            self.base = llama_model(Size(layers=32))
            torch.set_default_dtype(torch.float32)
            self.model = peft.get_peft_model(self.base, lora).train()
        weights = [each for each in self.model.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(weights, fused=True)
        sum(each.sum() for each in weights).backward()
        self.optimizer.step()  # Its state exists from now on.

    def fits(self, loss: Loss, length: int) -> bool:
        self.optimizer.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        with contextlib.suppress(torch.OutOfMemoryError):
            loss(torch.zeros(1, length, dtype=torch.int64, device="cuda")).backward()
            self.optimizer.step()
            return True
        return False


def checkpointed_loss(training: Training, tiles_loss: bool) -> Loss:
    """It is spared a mask, which the simulated device's values might ask for."""
    training.model.enable_input_require_grads()
    for layer in training.base.model.layers:
        layer.forward = _checkpointing(layer.forward)

    def of_rows(hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(training.base.lm_head(hidden).float(), labels, reduction="sum")

    def loss(tokens: torch.Tensor) -> torch.Tensor:
        if not tiles_loss:
            return training.model(tokens, labels=tokens).loss
        hidden = training.base.model(tokens).last_hidden_state[0]
        tiles = zip(hidden.split(LOSS_TILE), tokens[0].split(LOSS_TILE), strict=True)
        return sum(checkpoint(of_rows, *tile, use_reentrant=False) for tile in tiles)

    return loss


def checkpointed(card: str, tiles_loss: bool) -> list[Any]:
    training = Training(card)
    loss = checkpointed_loss(training, tiles_loss)

    def runs_out(length: int) -> bool:
        gc.collect()
        torch.cuda.empty_cache()
        return not training.fits(loss, length)

    longest = LENGTHS[bisect.bisect(LENGTHS[:256], False, key=runs_out) - 1]
    assert not runs_out(longest)
    return [longest, _reserved()]


def _checkpointing(forward: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(forward, *args, use_reentrant=False, **kwargs | {"attention_mask": None})

    return call


def planned(card: str, others: list[int], host: str | None) -> list[list[Any]]:
    """The longest row that `"auto"` does not refuse, and then the others' lengths."""
    training, backend = Training(card), fxpasses.Backend(memory_budget="auto", host_budget=host)
    compiled = torch.compile(
        lambda x, mask: training.model(x, mask, labels=x).loss, backend=backend
    )

    def loss(tokens: torch.Tensor) -> torch.Tensor:
        mask = torch.ones_like(tokens)
        for each in (tokens, mask):
            torch._dynamo.mark_dynamic(each, 1)
        return compiled(tokens, mask)

    def row(length: int) -> list[Any]:
        return [length, _reserved(), *_plan_of(backend)]

    for longest in LENGTHS[LENGTHS.index(LONGEST[card]) :: -1]:
        if training.fits(loss, longest):
            break
        if torch.cuda.memory_stats()["num_ooms"]:
            raise RuntimeError(f"{longest} tokens were not refused, and ran out of memory")
    rows = [row(longest)]
    for length in others:
        torch.cuda.empty_cache()
        assert training.fits(loss, length)
        rows.append(row(length))
    return rows


def _plan_of(backend: fxpasses.Backend) -> list[str]:
    plan = backend.report.graphs[-1].plan
    return [f"{plan.host.peak_bytes / 2**30:.1f}", f"{plan.chosen.time:.2f}"]


def _reserved() -> str:
    return f"{torch.cuda.max_memory_reserved() / 2**30:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", choices=CARDS, action="append", help="in GB; by default each")
    table = Table(f"Simulated, torch {torch.__version__}.", HEADERS)
    for card in parser.parse_args().card or CARDS:
        lengths = []
        for name, tiles_loss in (("Checkpointing", False), ("With a tiled loss too", True)):
            row = in_new_process(checkpointed, card, tiles_loss)
            table.add([f"{card} GB", name, *row])
            lengths.append(row[0])
        progress("compiling the step")
        for name, host in (("fxpasses", None), (f"With {HOSTS[card]} of host", HOSTS[card])):
            for row in in_new_process(planned, card, lengths, host):
                table.add([f"{card} GB", name, *row])


if __name__ == "__main__":
    main()
