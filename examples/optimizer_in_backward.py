"""Step the optimizer inside backward, so that no more than one block's gradients ever exist."""

import argparse
import copy
from collections.abc import Callable

import torch
from peak import DEVICE, peak_mib
from torch import nn

import fxpasses


def step_in_backward(model: nn.Module) -> None:
    optimizers = {weight: torch.optim.SGD([weight], lr=0.005) for weight in model.parameters()}

    def step(weight: torch.Tensor) -> None:
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(step)


def train(name: str, model: Callable[..., torch.Tensor], x: torch.Tensor) -> None:
    def step() -> None:
        loss = nn.functional.mse_loss(model(x), x.roll(1, -1))
        loss.backward()
        losses.append(loss.item())

    losses: list[float] = []
    for _ in range(3):
        step()
    print(f"{name:10} peak {peak_mib(step):5.1f} MiB, loss {losses[0]:.5f} -> {losses[-1]:.5f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiler", default="inductor", choices=["inductor", "eager"])
    backend = fxpasses.Backend(compiler=parser.parse_args().compiler)
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(256, 4, 1024, 0.0, "gelu", batch_first=True, norm_first=True)
    eager = nn.TransformerEncoder(layer, 12, enable_nested_tensor=False).to(DEVICE)
    ours, x = copy.deepcopy(eager), torch.randn(2, 128, 256, device=DEVICE)
    step_in_backward(eager)
    step_in_backward(ours)
    print(f"All gradients would take {sum(p.nbytes for p in ours.parameters()) / 2**20:.1f} MiB.")
    train("eager", eager, x)
    train("fxpasses", torch.compile(ours, backend=backend), x)
