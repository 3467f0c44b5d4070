"""Offloading under the simulator's check of ordering, which has to notice a missing wait."""

import gc

import pytest
import torch
from torch import nn

import fxpasses
from benchmarks.measure import peak_of
from fxpasses.runtime.offload import Offloaded
from tools.simulated_cuda import library
from tools.simulated_cuda.ordering import checker

pytestmark = [
    pytest.mark.inductor,
    pytest.mark.skipif(not library.is_simulated(), reason="it needs scripts/simulate-cuda"),
]
GIB = 2**30
WIDTH = 4096


@pytest.fixture(autouse=True)
def only_on_cuda(device):
    if device != "cuda":
        pytest.skip("it needs CUDA")
    yield
    gc.collect()
    findings, checker.findings = checker.findings, []
    assert not findings


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        heads = self.qkv(x).view(1, -1, 3, WIDTH // 128, 128).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads)
        return x + self.out(mixed.transpose(1, 2).reshape(x.shape))


def job(budget=3 * GIB, host="16GiB", **options):
    model = nn.Sequential(*(Block() for _ in range(16))).bfloat16().requires_grad_(False)
    backend = fxpasses.Backend(memory_budget=budget, host_budget=host)
    loss = torch.compile(lambda x: model(x).float().square().mean(), backend=backend, **options)
    return loss, backend


def rows(count=16384):
    return torch.empty(count, WIDTH, dtype=torch.bfloat16, requires_grad=True)


def test_the_step_is_ordered_on_any_stream():
    (loss, backend), x = job(), rows()
    assert peak_of(lambda: loss(x).backward(), "cuda") <= 3 * GIB
    assert backend.report.graphs[-1].plan.host.hidden_share > 0.5
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        first = loss(rows())
    first.backward(retain_graph=True)
    first.backward()
    loss(x)
    torch.cuda.synchronize()
    assert not checker.findings


@pytest.mark.parametrize(
    ("half", "waiter", "finding"),
    [
        ("forward", "copy", "a copy to the host does not wait for a graph's write"),
        ("forward", "compute", "freeing a storage does not wait for a copy to the host"),
        ("backward", "copy", "a copy to the device does not wait for its allocation"),
        ("backward", "compute", "a graph's read does not wait for a copy to the device"),
    ],
)
def test_the_check_fails_without_any_one_of_the_waits(half, waiter, finding, monkeypatch):
    def all_but_one(stream, event):
        is_compute = stream == torch.cuda.default_stream()
        if (running, "compute" if is_compute else "copy") != (half, waiter):
            wait(stream, event)

    wait, running = torch.cuda.Stream.wait_event, "forward"
    monkeypatch.setattr(torch.cuda.Stream, "wait_event", all_but_one)
    loss = job()[0](rows())
    running = "backward"
    loss.backward()
    torch.cuda.synchronize()
    assert finding in checker.findings
    checker.findings.clear()


@pytest.mark.parametrize("method", ["send", "reload"])
def test_an_exception_frees_nothing_that_a_copy_still_uses(method, monkeypatch):
    def failing(self, *args):
        original(self, *args)
        if self.nbytes:
            raise KeyboardInterrupt

    (loss, _), x, original = job(), rows(), getattr(Offloaded, method)
    loss(x).backward()
    gc.collect()
    x.grad = None
    before = torch.cuda.memory_allocated()
    monkeypatch.setattr(Offloaded, method, failing)
    with pytest.raises(KeyboardInterrupt):
        loss(x).backward()
    gc.collect()
    assert torch.cuda.memory_allocated() == before


def test_what_cuda_has_pinned_stays_flat_and_within_the_budget():
    (loss, _), before, pinned = job(host="1.5GB", dynamic=True), library.pinned_bytes(), []
    for step in range(100):
        loss(rows(16384 - 61 * step)).backward()
        pinned.append(library.pinned_bytes() - before)
    assert GIB < pinned[20] == pinned[-1] <= 1.5e9
