"""See what the passes would do to a model, without compiling it."""

import torch
from torch import nn

import fxpasses


class Probe(nn.Module):
    """A trained adapter in front of a frozen network."""

    def __init__(self) -> None:
        super().__init__()
        self.adapter = nn.Conv2d(3, 16, 1)
        self.frozen = nn.Conv2d(16, 32, 3, padding=1).requires_grad_(False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.adapter(images).relu()
        features = self.frozen(features).relu()
        return nn.functional.avg_pool2d(features, 2)


print(fxpasses.explain(Probe(), (torch.randn(8, 3, 64, 64),)))
