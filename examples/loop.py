"""A plain training loop that measures itself, for the examples beside this file."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence

import torch
from peak import peak_mib
from tabulate import tabulate

Row = tuple[str, float, float, float, float]


def train(
    name: str,
    loss_of: Callable[[torch.Tensor], torch.Tensor],
    weights: Iterable[torch.Tensor],
    batches: Sequence[torch.Tensor],
) -> Row:
    """The first step compiles, the second is profiled, and the others are timed."""
    optimizer = torch.optim.AdamW([weight for weight in weights if weight.requires_grad], lr=1e-4)
    peaks, seconds, losses = [], [], []
    for batch in batches:

        def step(batch: torch.Tensor = batch) -> None:
            loss = loss_of(batch)
            loss.backward()
            losses.append(loss.item())  # This waits for a GPU.

        start = time.perf_counter()
        if len(losses) == 1:
            peaks.append(peak_mib(step))
        else:
            step()
        seconds.append(time.perf_counter() - start)
        optimizer.step()
        optimizer.zero_grad()
        print(f"{name}: step {len(losses)}, loss {losses[-1]:.4f}, {seconds[-1]:.1f} s", flush=True)
    return name, peaks[0], statistics.median(seconds[2:]), losses[0], losses[-1]


def print_table(rows: Sequence[Row]) -> None:
    headers = ["", "peak, MiB", "step, s", "first loss", "last loss"]
    print(f"\n{tabulate(rows, headers, floatfmt=('', '.1f', '.2f', '.4f', '.4f'))}")
