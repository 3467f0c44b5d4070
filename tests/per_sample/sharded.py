"""Run on each of two ranks: a model under FSDP2 and under DDP, against its plain twin."""

import copy

import torch
import torch.distributed as dist
from opacus import GradSampleModule
from opacus.optimizers import DistributedDPOptimizer
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrizations

import fxpasses
from fxpasses.opacus import private_backward

from .reference import assert_exact, check, clipped, loop, squared_error
from .test_models import Subclassed

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(0)
layers = Subclassed(2, 4, 3), parametrizations.weight_norm(nn.Conv2d(4, 4, 1)), nn.Linear(4, 3)
plain = nn.Sequential(*layers).double()
sharded, replicated = (
    copy.deepcopy(plain),
    nn.parallel.DistributedDataParallel(copy.deepcopy(plain)),
)
for module in (*sharded, sharded):
    fully_shard(module, mesh=mesh)
torch.manual_seed(dist.get_rank())
x, y = torch.randn(4 + dist.get_rank(), 2, 6, 6).double(), torch.randn(4 + dist.get_rank()).double()
check(sharded, x, y, reference=plain)

# Ordinary training still works, and a rank with no samples does not hold the other up.
sharded(x).sum().backward()
assert all(parameter.grad is not None for parameter in sharded.parameters())
function = fxpasses.per_sample_grads(sharded, squared_error, compiler="eager")
size = 2 * dist.get_rank()
assert len(function(x[:size], y[:size])["2.bias"]) == size

found = fxpasses.per_sample_grads(replicated, squared_error, compiler="eager")(x, y)
assert_exact(list(found.values()), list(loop(plain, squared_error, x, y)[0].values()))

# Opacus wraps DDP in turn. Each step releases the sum over both ranks, and that step's alone.
plain = nn.Linear(6, 3).double()
private = GradSampleModule(nn.parallel.DistributedDataParallel(plain))
optimizer = DistributedDPOptimizer(
    torch.optim.SGD(private.parameters(), 0),
    noise_multiplier=0,
    max_grad_norm=0.1,
    expected_batch_size=None,
    loss_reduction="sum",
)
twin = nn.Linear(6, 3).double()
twin.load_state_dict(plain.state_dict())
expected = clipped(loop(twin, squared_error, x, y)[0], 0.1)["weight"] * dist.get_rank()
dist.all_reduce(expected)
backward = private_backward(private, squared_error, optimizer, compiler="eager")
for _ in range(2):
    backward(x[: len(x) * dist.get_rank()], y[: len(y) * dist.get_rank()])
    optimizer.step()
    assert_exact(plain.weight.grad, expected)
    private.zero_grad()
print("equal to the loop")
dist.destroy_process_group()
