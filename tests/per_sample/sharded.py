"""Run on each of two ranks: a model under FSDP2 and under DDP, against its plain twin."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrizations

import fxpasses

from .reference import assert_exact, check, loop, squared_error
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
print("equal to the loop")
dist.destroy_process_group()
