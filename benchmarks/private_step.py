"""A DP-SGD step at batch 32, beside Opacus's two modes and a step with no privacy."""

import argparse
import copy
import ctypes
import warnings
from collections.abc import Callable

import opacus
import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fxpasses.opacus import private_backward

from .measure import MIB, peak_of, time_ratios

BATCH = 32


def cnn():
    """A network for 32 by 32 images, with 0.6 million weights."""
    layers, width = [], 3
    for channels in (32, 64, 128):
        layers += [nn.Conv2d(width, channels, 3, padding=1), nn.GroupNorm(8, channels)]
        layers += [nn.ReLU(), nn.AvgPool2d(2)]
        width = channels
    head = nn.Flatten(), nn.Linear(width * 16, 256), nn.ReLU(), nn.Linear(256, 10)
    return nn.Sequential(*layers, *head), torch.randn(BATCH, 3, 32, 32)


class Block(nn.Module):
    """Written with `nn.Linear`, since Opacus has no rule for `nn.MultiheadAttention`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Pool(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.mean(1)


def transformer():
    """A classifier of 64 tokens, with two layers and 2.9 million weights."""
    layers = nn.Embedding(5000, 256), Block(256), Block(256), Pool(), nn.Linear(256, 10)
    return nn.Sequential(*layers), torch.randint(5000, (BATCH, 64))


def step_of(mode: str, model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> Callable[[], None]:
    optimizer, criterion = torch.optim.SGD(model.parameters(), 0.01), nn.CrossEntropyLoss()
    if mode != "not private":
        model, optimizer, *rest = opacus.PrivacyEngine().make_private(
            module=model,
            optimizer=optimizer,
            criterion=criterion,
            data_loader=DataLoader(TensorDataset(x, y), BATCH),
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            poisson_sampling=False,
            grad_sample_mode="ghost" if mode == "ghost" else "hooks",
        )
        criterion = rest[0] if mode == "ghost" else criterion
    ours = private_backward(model, criterion, optimizer) if mode == "fxpasses" else None

    def step() -> None:
        ours(x, y) if ours else criterion(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)

    return step


def keep_freed_memory() -> None:
    """Otherwise page faults on large blocks would count against whoever allocates the most."""
    mallopt = ctypes.CDLL("libc.so.6").mallopt
    trim_threshold, mmap_max = -1, -4
    assert mallopt(trim_threshold, 2**31 - 1) and mallopt(mmap_max, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    keep_freed_memory()
    rows = []
    for make in (cnn, transformer):
        torch.manual_seed(0)
        model, x = (item.to(options.device) for item in make())
        y = torch.randint(10, (BATCH,), device=options.device)
        modes = ("not private", "hooks", "ghost", "fxpasses")
        steps = {mode: step_of(mode, copy.deepcopy(model), x, y) for mode in modes}
        for step in [*steps.values()] * 3:
            step()
        times = time_ratios(steps, "not private", options.rounds)
        for mode, step in steps.items():
            peak = peak_of(step, options.device) / MIB
            rows.append([make.__name__, mode, times[mode], times[mode] / times["fxpasses"], peak])
    headers = ["Model", "Step", "Time over not private", "Time over fxpasses", "Peak, MiB"]
    print(tabulate(rows, headers, tablefmt="github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
