"""Train one model under stock Inductor and under fxpasses, and compare what backward holds."""

import copy

import torch
from tabulate import tabulate
from torch import nn


class Block(nn.Sequential):
    def __init__(self, width: int) -> None:
        wide = nn.Linear(width, 4 * width)
        super().__init__(nn.LayerNorm(width), wide, nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + nn.functional.dropout(super().forward(x), 0.1)


def train(model: nn.Module, backend: str, x: torch.Tensor) -> tuple[float, float, float]:
    """MiB saved for backward, and the first and the last loss."""
    model = copy.deepcopy(model)
    compiled = torch.compile(model, backend=backend)  # The one line that changes.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    alive_anyway = {tensor.untyped_storage().data_ptr() for tensor in (x, *model.parameters())}
    torch.manual_seed(0)
    losses = []
    for _ in range(5):
        out = compiled(x)
        storages = [tensor.untyped_storage() for tensor in out.grad_fn.saved_tensors]
        saved = {s.data_ptr(): s.nbytes() for s in storages if s.data_ptr() not in alive_anyway}
        loss = nn.functional.mse_loss(out, x.tanh())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return sum(saved.values()) / 2**20, losses[0], losses[-1]


if __name__ == "__main__":
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(*(Block(128) for _ in range(3))).to(device)
    x = torch.randn(16, 256, 128, device=device)
    print("Compiling twice; the first run takes about a minute.")
    rows = [(backend, *train(model, backend, x)) for backend in ("inductor", "fxpasses")]
    headers = ["backend", "saved for backward, MiB", "first loss", "last loss"]
    print(tabulate(rows, headers, floatfmt=("", ".1f", ".5f", ".5f")))
