"""What only CUDA's build shows. These read no values, so `scripts/simulate-cuda` can run them."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxpasses
from benchmarks.measure import memory, peak_of
from benchmarks.real_workloads import Size, build
from fxpasses.liveness.lifetimes import allocated

from ..helpers import remarks

pytestmark = pytest.mark.inductor


@pytest.fixture(autouse=True)
def only_on_cuda(device):
    if device != "cuda":
        pytest.skip("it needs CUDA, real or simulated")


def trained(model, loss, passes=None):
    torch.compiler.reset()
    backend = fxpasses.Backend(passes)
    compiled = torch.compile(loss, backend=backend)
    compiled().backward()
    model.zero_grad()
    return backend.report, memory(compiled, "cuda")


@pytest.mark.parametrize("is_operator", [False, True])
def test_a_triton_kernel_whose_result_backward_needs(is_operator):
    from .triton_kernels import Exponential, exponential_operator

    model, x = (
        nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)),
        torch.randn(512, 64),
    )
    exponential = exponential_operator if is_operator else Exponential.apply
    report, _ = trained(model, lambda: exponential(model(x)).sin().sum())
    assert remarks(report, "RecomputeCheapActivations")
    assert any("triton" in tensor.fate for tensor in report.graphs[0].saved_after)


def test_a_dropout_mask_is_packed_without_its_random_numbers_being_stored():
    layers = [layer for _ in range(4) for layer in (nn.Linear(1024, 1024), nn.Dropout())]
    model, x = nn.Sequential(*layers).bfloat16(), torch.randn(4096, 1024).bfloat16()
    report, used = trained(model, lambda: model(x).sum())
    assert len(remarks(report, "PackSavedTensors")) == 4
    model.zero_grad()
    temporaries = peak_of(
        lambda: torch.compile(lambda: model(x).sum(), backend="fxpasses")(), "cuda"
    )
    assert temporaries - used.held < 4 * x.numel()


def test_dead_buffers_are_freed_early_if_the_peak_falls():
    job = build("bert_large", Size(layers=2, divisor=4), "cuda")
    model, loss = nn.ParameterList(job.leaves), lambda: job.function(*job.args)
    others = [p for p in fxpasses.default_passes() if type(p).__name__ != "FreeBuffersEarly"]
    (report, ours), (_, reusing) = trained(model, loss), trained(model, loss, others)
    assert remarks(report, "FreeBuffersEarly")
    assert ours.peak < reusing.peak
    assert report.peak_bytes_after == pytest.approx(ours.peak, rel=0.1)


@pytest.mark.parametrize(("rows", "classes"), [(8192, 50257), (8191, 50304)])
def test_a_head_that_inductor_pads_is_tiled(rows, classes):
    head, labels = nn.Linear(768, classes).bfloat16(), torch.zeros(1, rows, dtype=torch.int64)
    hidden = torch.randn(1, rows, 768, dtype=torch.bfloat16, requires_grad=True)
    report, used = trained(head, lambda: F.cross_entropy(head(hidden)[0].float(), labels[0]))
    assert any("constant_pad_nd" in each.before for each in report.graphs[0].snapshots)
    assert remarks(report, "ChunkCrossEntropy")
    assert used.peak < 0.6 * rows * classes * 2


def test_attention_is_repeated_only_without_dropout():
    def saved_by_attention(dropout):
        def loss():
            query, key, value = model(x).view(8, 64, 3, 32, 64).permute(2, 0, 3, 1, 4)
            return F.scaled_dot_product_attention(query, key, value, dropout_p=dropout).sin().sum()

        saved = trained(model, loss)[0].graphs[0].saved_after
        return sum(t.nbytes for t in saved if "scaled_dot_product" in t.fate)

    model, x = nn.Linear(4096, 3 * 2048).bfloat16(), torch.randn(512, 4096).bfloat16()
    assert saved_by_attention(0.0) == 0 < saved_by_attention(0.1)


def test_a_budget_holds_and_attention_with_dropout_is_repeated():
    job = build("bert_large", Size(layers=4, divisor=4), "cuda")

    def step(budget):
        backend = fxpasses.Backend(memory_budget=budget)
        compiled = torch.compile(job.function, backend=backend)
        job.step(compiled)
        peak = memory(lambda: job.forward(compiled), "cuda").peak
        job.drop_gradients()
        assert peak <= backend.report.peak_bytes_after
        return backend.report

    report = step("min")
    attention = [t for t in report.graphs[0].saved_before if t.example_shape == (32, 16, 128)]
    assert "to meet the budget" in attention[0].fate
    budget = (report.tradeoffs[0].peak_bytes + report.tradeoffs[-1].peak_bytes) // 2
    assert report.peak_bytes_after < step(budget).peak_bytes_after <= budget


@pytest.mark.parametrize("size", [100, 2**20, 3_300_000, 2**22, 11_600_000, 25_825_000])
def test_a_budget_rounds_as_the_allocator_does(size):
    torch.cuda.empty_cache()
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
        taken = peak_of(lambda: [torch.empty(size, dtype=torch.uint8) for _ in range(30)], "cuda")
    assert taken == pytest.approx(30 * allocated(size, torch.device("cuda")), abs=30)


def test_backwards_masks_are_forwards_in_tritons_interpreter():
    if "SIMULATED_CUDA" not in os.environ:
        pytest.skip("a real GPU checks this with scripts/gpu")
    command = [sys.executable, "-m", "tests.cuda.interpreted_dropout"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
