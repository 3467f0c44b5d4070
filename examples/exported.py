"""Rewrite an exported program, so that it takes any strides and its in-place ReLU is cheap."""

import tempfile
from pathlib import Path

import torch
from torch import nn

import fxpasses


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.linear(x).relu_().sum() + x.view(-1, 8).norm(dim=1).mean()


program = torch.export.export(Model(), (torch.randn(2, 3, 8),))
print(fxpasses.explain(program), end="\n\n")

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder) / "model.pt2"
    torch.export.save(fxpasses.apply(program), path)
    loaded = torch.export.load(path).module()  # This needs no fxpasses.

transposed = torch.randn(3, 2, 8).transpose(0, 1)
loaded(transposed).backward()
print("The rewritten program trains on a transposed input.")
