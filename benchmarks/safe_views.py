"""What `fxpasses.safe_views()` costs a training step in which no view fails."""

from collections.abc import Callable

import torch
from tabulate import tabulate
from torch import nn

import fxpasses

from .measure import time_ratios


def slowdown(width: int, tokens: int, compiled: bool) -> float:
    model: Callable[..., torch.Tensor] = nn.TransformerEncoderLayer(
        width, 4, 4 * width, dropout=0, batch_first=True
    )
    if compiled:
        model = torch.compile(model, backend="fxpasses", dynamic=False)
    x = torch.randn(8, tokens // 8, width)

    def step() -> None:
        model(x).sum().backward()

    step()
    steps = {"plain": step, "guarded": fxpasses.safe_views()(step)}
    return time_ratios(steps, "plain", rounds=31)["guarded"]


if __name__ == "__main__":
    sizes = [(32, 64), (128, 512), (512, 2048)]
    rows = [(*size, slowdown(*size, False), slowdown(*size, True)) for size in sizes]
    print(tabulate(rows, ["Width", "Tokens", "Eager", "Compiled"], "github", floatfmt=".2f"))
