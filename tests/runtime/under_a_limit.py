"""A loop with a limit on its memory: eager runs out, and "auto" trains on, through a long batch."""

import resource

import psutil
import torch
from torch import nn

import fxpasses

WIDTH, ROOM = 16, 700 * 2**20


class Block(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def train(model, lengths):
    optimizer = torch.optim.AdamW(model.parameters())
    for length in lengths:
        model(torch.randn(4, length, WIDTH)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


torch.set_num_threads(1)
layers = ([nn.Linear(WIDTH, 8 * WIDTH), nn.Tanh(), nn.Linear(8 * WIDTH, WIDTH)] for _ in range(24))
network = nn.Sequential(*(Block(*each) for each in layers))
train(network, [4])
torch.compile(torch.sin, backend="aot_eager")(torch.ones(1))  # The compiler is now imported.
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + ROOM,) * 2)
try:
    train(network, [16384])
except RuntimeError as error:
    print("out" if "allocate memory" in str(error) else error)
train(fxpasses.prepare(network, compiler="eager"), [8, 16384, 100, 12000, 16384])
print("trained")
try:
    train(network, [400_000])
except fxpasses.MemoryBudgetError as error:
    print("refused" if error.largest_batch < 4 else error)
