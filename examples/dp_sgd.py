"""DP-SGD with Opacus's sampling, noise and accounting, and gradients from fxpasses."""

import argparse

import opacus
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fxpasses.opacus import private_backward

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--compiler", default="inductor", choices=["inductor", "eager"])
compiler = parser.parse_args().compiler

torch.manual_seed(0)
labels = torch.randint(4, (1024,))
images = torch.randn(4, 1, 8, 8)[labels] + torch.randn(1024, 1, 8, 8)
model = nn.Sequential(
    nn.Conv2d(1, 8, 3, padding=1, padding_mode="reflect"),
    nn.ReLU(inplace=True),
    nn.Flatten(),
    nn.Linear(512, 4),
)

engine = opacus.PrivacyEngine(accountant="rdp")
private_model, optimizer, loader = engine.make_private(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.2),
    data_loader=DataLoader(TensorDataset(images, labels), batch_size=32),
    noise_multiplier=1.0,
    max_grad_norm=1.0,
)
backward = private_backward(private_model, nn.CrossEntropyLoss(), optimizer, compiler=compiler)

for epoch in range(3):
    losses = []
    for x, y in loader:  # Poisson sampling gives each batch its own size.
        optimizer.zero_grad()
        losses.append(backward(x, y))  # In place of criterion(model(x), y).backward()
        optimizer.step()
    loss, epsilon = torch.cat(losses).mean(), engine.get_epsilon(delta=1e-5)
    print(f"epoch {epoch}: loss {loss:.3f}, epsilon {epsilon:.2f}")
