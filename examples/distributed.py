"""One model under DDP, FSDP2 and tensor parallelism, with the gradients of a single process.

Run `torchrun --nproc-per-node=2 --master-addr=127.0.0.1 examples/distributed.py`.
"""

import argparse
import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fxpasses


class Block(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def ddp(model: nn.Sequential, mesh: DeviceMesh, backend: fxpasses.Backend) -> nn.Module:
    # Dynamo cuts the graph at each bucket, so that communication overlaps backward.
    wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    return torch.compile(wrapped, backend=backend)


def fsdp2(model: nn.Sequential, mesh: DeviceMesh, backend: fxpasses.Backend) -> nn.Module:
    for block in model:
        block.compile(backend=backend)
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model: nn.Sequential, mesh: DeviceMesh, backend: fxpasses.Backend) -> nn.Module:
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return torch.compile(model, backend=backend, fullgraph=True)


def whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiler", default="inductor", choices=["inductor", "eager"])
    parser.add_argument("--memory-budget", nargs="+", help="one for all ranks, or one for each")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    budgets = options.memory_budget or [None]
    mesh = init_device_mesh("cpu", (ranks,))
    torch.manual_seed(0)
    single, batch = nn.Sequential(*(Block() for _ in range(4))), torch.randn(64 * ranks, 128)
    single(batch).square().mean().backward()

    for parallelize in (ddp, fsdp2, tensor_parallel):
        model, budget = copy.deepcopy(single), budgets[rank % len(budgets)]
        backend = fxpasses.Backend(compiler=options.compiler, memory_budget=budget)
        share = batch if parallelize is tensor_parallel else batch.chunk(ranks)[rank]
        parallel = parallelize(model, mesh, backend)
        parallel(share).square().mean().backward()
        for ours, expected in zip(model.parameters(), single.parameters(), strict=True):
            torch.testing.assert_close(whole(ours.grad), expected.grad)
        reports = [None] * ranks
        dist.all_gather_object(reports, backend.report)
        assert len(budgets) > 1 or all(report.graphs == reports[0].graphs for report in reports)
        if rank == 0:
            print(f"{parallelize.__name__}: {str(backend.report).splitlines()[0]}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
