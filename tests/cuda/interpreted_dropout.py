"""Dropout's gradients from CUDA's generated code, run in Triton's interpreter."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxpasses
from tools.simulated_cuda.interpreter import computing_values

WIDTH = 64


class Block(nn.Module):
    """One mask is drawn in a flat kernel, and the other in the norm's reduction."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        return self.norm(x + F.dropout(self.down(F.dropout(self.up(x).tanh(), 0.3)), 0.3))


class PreNormBlock(Block):
    def forward(self, x):
        return x + F.dropout(self.down(self.up(self.norm(x)).tanh()), 0.3)


def gradients(function, model, x):
    torch.manual_seed(1)
    found = torch.autograd.grad(function(x).sin().sum(), [*model.parameters()])
    return torch.cat([each.flatten() for each in found]).cpu()


def masks(x):
    """The gradient of `x` is backward's mask, as the result is forward's."""
    dropped = F.dropout(x, 0.5)
    return dropped, dropped.sum(1)


def main():
    with computing_values():
        torch.manual_seed(0)
        blocks = Block(), Block(), PreNormBlock(), PreNormBlock(), PreNormBlock()
        model, x = nn.Sequential(*blocks).cuda(), torch.randn(160, WIDTH).cuda()
        stock = gradients(torch.compile(model), model, x)
        for budget in (None, "min"):
            ours = torch.compile(model, backend=fxpasses.Backend(memory_budget=budget))
            error = (gradients(ours, model, x) - stock).norm() / stock.norm()
            print(f"memory_budget={budget}: {error:.1e}")
            assert error < 1e-4
        ones = torch.ones(160, WIDTH).cuda().requires_grad_()
        run = torch.compile(lambda x: checkpoint(masks, x, use_reentrant=False), backend="fxpasses")
        dropped, _ = run(ones)
        (gradient,) = torch.autograd.grad(dropped, ones, torch.ones(160, WIDTH).cuda())
        assert torch.equal(gradient.cpu(), dropped.detach().cpu())


if __name__ == "__main__":
    main()
