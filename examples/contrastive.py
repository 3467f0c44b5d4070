"""Train two towers with CLIP's loss, on a batch that eager mode cannot fit under a memory limit."""

import argparse
import resource

import psutil
import torch
import torch.nn.functional as F
from peak import DEVICE
from torch import nn

import fxpasses

FEATURES, WIDTH = 32, 64


class Towers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.image, self.text = nn.Linear(FEATURES, WIDTH), nn.Linear(FEATURES, WIDTH)
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, images: torch.Tensor, texts: torch.Tensor) -> torch.Tensor:
        """The loss as the paper has it, with a score for every pair of the batch."""
        images, texts = F.normalize(self.image(images)), F.normalize(self.text(texts))
        scores = self.log_scale.exp() * images @ texts.T
        own = torch.arange(len(scores), device=scores.device)
        return (F.cross_entropy(scores, own) + F.cross_entropy(scores.T, own)) / 2


def train(model: nn.Module, pairs: int, steps: int) -> list[float]:
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.02), []
    for _ in range(steps):
        images = torch.randn(pairs, FEATURES, device=DEVICE)
        loss = model(images, images.flip(1) + 0.1 * torch.randn_like(images))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def leave_only(nbytes: int) -> None:
    if DEVICE == "cuda":
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + nbytes) / total)
    else:
        limit = psutil.Process().memory_info().data + nbytes
        resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__ + " On a CPU it needs Linux.")
    parser.add_argument("--compiler", default="inductor", choices=["inductor", "eager"])
    parser.add_argument("--pairs", type=int, default=16384)
    parser.add_argument("--limit-mib", type=int, default=900)
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    torch.manual_seed(0)
    towers = Towers().to(DEVICE)
    train(towers, 256, 1)  # So that the threads and the optimizer's modules are in memory.
    leave_only(options.limit_mib * 2**20)
    try:
        train(towers, options.pairs, 1)
        print("eager: fits")
    except RuntimeError as error:
        if "memory" not in str(error):
            raise
        print("eager: out of memory")
    compiled = torch.compile(towers, backend=fxpasses.Backend(compiler=options.compiler))
    losses = train(compiled, options.pairs, options.steps)
    print(f"fxpasses: loss {losses[0]:.3f} -> {losses[-1]:.3f}")
