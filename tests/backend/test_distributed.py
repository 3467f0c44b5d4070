"""Collectives stay as stock has them. `test_examples.py` checks gradients on two real ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import fxpasses
from benchmarks.measure import memory
from fxpasses.graph.nodes import is_collective

from ..helpers import leaves, remarks, step


@pytest.fixture(autouse=True)
def group():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield dist.group.WORLD
    dist.destroy_process_group()


class Collectives(fxpasses.Pass):
    stage = "split"

    def __init__(self):
        self.by_graph = []

    def rewrite(self, graph_module):
        found = filter(is_collective, graph_module.graph.nodes)
        self.by_graph.append([(node.target, node.meta["val"].shape) for node in found])
        return False


class Residual(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return x + self.inner(x)


def gathered(shard):
    return collectives.all_gather_tensor(shard, 0, dist.group.WORLD) * 1


class ShardedLinear(torch.autograd.Function):
    """Its backward has a collective that no gradient feeds, which could run in either half."""

    @staticmethod
    def forward(ctx, x, shard):
        ctx.save_for_backward(shard)
        return x @ gathered(shard)

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ gathered(ctx.saved_tensors[0] * 2).t() / 2, None


def model(x, shard):
    x = ShardedLinear.apply(x, shard).relu()
    x = nn.functional.gelu(collectives.all_reduce(x, "sum", dist.group.WORLD))
    # Backward rebuilds the operand of this one, and must not go on to send it again.
    return nn.functional.dropout(x.sin()) + collectives.all_reduce(x, "sum", dist.group.WORLD)


def test_no_collective_is_repeated_moved_or_reordered():
    args, spies = (*leaves((128, 64)), torch.randn(32, 64)), [Collectives(), Collectives()]
    for passes, spy in zip(([], fxpasses.default_passes()), spies, strict=True):
        backend = fxpasses.Backend([*passes, spy], "eager")
        step(torch.compile(model, backend=backend, fullgraph=True), args)
    stock, ours = (spy.by_graph for spy in spies)
    assert ours == stock
    assert all(stock)
    assert remarks(backend.report, "PackSavedTensors")


def test_a_budget_repeats_no_collective():
    def calls(budget):
        backend = fxpasses.Backend(compiler="eager", memory_budget=budget)
        compiled = torch.compile(layers, backend=backend, fullgraph=True)
        with torch.profiler.profile() as trace:
            step(compiled, leaves((2048, 64), (64, 64)))
        return [event.name for event in trace.events() if event.name.startswith("c10d::")], backend

    def layers(x, weight):
        for _ in range(4):
            x = collectives.all_reduce((x @ weight).sin() @ weight, "sum", dist.group.WORLD).tanh()
        return x

    (expected, _), (found, backend) = calls(None), calls("min")
    assert found == expected
    assert expected
    assert any("budget" in t.fate for t in backend.report.graphs[0].saved_before)


def test_a_report_on_one_rank_alone_talks_to_no_other(monkeypatch):
    calls = []
    monkeypatch.setattr(
        torch._functorch.partitioners,
        "_sync_decision_cross_ranks",
        lambda graph, saved: calls.append(graph) or saved,
    )
    with torch._functorch.config.patch(_sync_decision_cross_ranks=True):
        step(torch.compile(torch.sin, backend=fxpasses.Backend(compiler="eager")), leaves(3))
    assert len(calls) == 1


@pytest.mark.parametrize("reduces", [True, False])
def test_a_budget_follows_fsdp2_as_it_reduces_gradients_to_shards(reduces, device):
    blocks = (
        nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)) for _ in range(12)
    )
    model, x = nn.Sequential(*map(Residual, blocks)), torch.randn(64, 256, requires_grad=True)
    backend, mesh = (
        fxpasses.Backend(compiler="eager", memory_budget="1GB"),
        init_device_mesh(device, (2,)),
    )
    for block in model:
        block.compile(backend=backend)
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh).set_requires_gradient_sync(reduces)
    for _ in range(2):  # The second adds to the gradients of the first.
        peak = memory(lambda: model(x).sum(), device).peak
        assert peak <= backend.report.graphs[-1].plan.chosen.peak_bytes < 1.5 * peak
