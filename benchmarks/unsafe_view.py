"""How much faster an exported MLP with in-place ReLUs trains after `fxpasses.apply`."""

import statistics

import torch
from tabulate import tabulate
from torch import nn

import fxpasses

from .measure import time_ratios

# Batch, sequence length, width, hidden width
SHAPES = [
    (8, 128, 64, 256),
    (32, 128, 64, 256),
    (16, 256, 128, 512),
    (8, 256, 256, 1024),
    (4, 256, 512, 2048),
]


def speedup(batch: int, length: int, width: int, hidden: int) -> float:
    layers = (nn.Linear(width, hidden), nn.ReLU(inplace=True), nn.Linear(hidden, width))
    x = torch.randn(batch, length, width)
    program = torch.export.export(nn.Sequential(*layers), (x,))
    before, after = program.module(), fxpasses.apply(program).module()
    steps = {
        "before": lambda: before(x).sum().backward(),
        "after": lambda: after(x).sum().backward(),
    }
    return time_ratios(steps, "after", rounds=31, repeats=3)["before"]


if __name__ == "__main__":
    rows = [(str(shape), speedup(*shape)) for shape in SHAPES]
    rows.append(("geometric mean", statistics.geometric_mean(ratio for _, ratio in rows)))
    print(tabulate(rows, ["Batch, length, width, hidden", "Speedup"], "github", floatfmt=".2f"))
