"""Llama 8B's estimated step time at checkpointing's peak, with a host and without one.

Run it through scripts/simulate-cuda.
"""

import argparse

import torch

import fxpasses

from .long_context import Training, checkpointed_loss
from .measure import in_new_process, memory
from .table import Table

GIB = 2**30
HOST = "64GiB"
HEADERS = ["Budget", "GiB", "Host", "Peak, GiB", "Offloaded, GiB", "Hidden", "Estimated time"]


def tokens_of(length: int) -> torch.Tensor:
    return torch.zeros(1, length, dtype=torch.int64, device="cuda")


def checkpointed_peak(length: int, tiles_loss: bool) -> int:
    """With whole logits it may not fit the card. It is linear, so two shorter rows tell."""
    training = Training("80")
    loss = checkpointed_loss(training, tiles_loss)

    def peak(length: int) -> int:
        training.optimizer.zero_grad()
        return memory(lambda: loss(tokens_of(length)), "cuda").peak

    return peak(length) if tiles_loss else 2 * peak(length * 3 // 4) - peak(length // 2)


def planned(length: int, budget: int, host: str | None) -> list[str]:
    """Raises unless the budget holds."""
    training, backend = Training("80"), fxpasses.Backend(memory_budget=budget, host_budget=host)
    loss = torch.compile(lambda x: training.model(x, labels=x).loss, backend=backend)
    training.optimizer.zero_grad()
    if (peak := memory(lambda: loss(tokens_of(length)), "cuda").peak) > budget:
        raise RuntimeError(f"the step peaks at {peak} under a budget of {budget}")
    plan = backend.report.graphs[-1].plan
    sizes = (f"{nbytes / GIB:.1f}" for nbytes in (peak, plan.host.peak_bytes))
    return [*sizes, f"{plan.host.hidden_share:.0%}", f"{plan.chosen.time:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768)
    length = parser.parse_args().tokens
    table = Table(f"Simulated, torch {torch.__version__}, {length} tokens.", HEADERS)
    for name, tiles_loss in (("Checkpointing's peak", False), ("With a tiled loss too", True)):
        budget = in_new_process(checkpointed_peak, length, tiles_loss)
        for host in (None, HOST):
            row = in_new_process(planned, length, budget, host)
            table.add([name, f"{budget / GIB:.1f}", host or "None", *row])


if __name__ == "__main__":
    main()
