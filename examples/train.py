"""Train a small model with gradient checkpointing, and then under a memory budget. No download."""

import argparse
import copy

import torch
from loop import print_table, train
from peak import DEVICE
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxpasses


class Block(nn.Sequential):
    def __init__(self, width: int) -> None:
        wide = nn.Linear(width, 4 * width)
        super().__init__(nn.LayerNorm(width), wide, nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory-budget", default="80MB")
    parser.add_argument("--compiler", default="inductor", choices=["inductor", "eager"])
    options = parser.parse_args()
    backend = fxpasses.Backend(compiler=options.compiler, memory_budget=options.memory_budget)
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(128) for _ in range(8))).to(DEVICE)
    peer, batches = copy.deepcopy(model), torch.randn(6, 8192, 128, device=DEVICE).unbind()

    def checkpointed(x: torch.Tensor) -> torch.Tensor:
        for block in peer:
            x = checkpoint(block, x, use_reentrant=False)
        return x.square().mean()

    @torch.compile(backend=backend)  # The one line that changes.
    def within_budget(x: torch.Tensor) -> torch.Tensor:
        return model(x).square().mean()

    rows = [
        train("checkpointing", checkpointed, peer.parameters(), batches),
        train(f"fxpasses, {options.memory_budget}", within_budget, model.parameters(), batches),
    ]
    print_table(rows)


if __name__ == "__main__":
    main()
