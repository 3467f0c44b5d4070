"""LoRA on a quantized base, with the packages that people use."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxpasses
from benchmarks.measure import memory
from fxpasses import config

from ..helpers import assert_same_step, slow, tile_from

WIDTH = 64


def bitsandbytes(kind, **options):
    def quantized(plain):
        layers = pytest.importorskip("bitsandbytes").nn
        layer = getattr(layers, kind)(plain.in_features, plain.out_features, False, **options)
        layer.load_state_dict(plain.state_dict())
        return layer.to(plain.weight.device)

    return quantized


def torchao_int8(plain):
    library = pytest.importorskip("torchao.quantization")
    library.quantize_(plain, library.Int8WeightOnlyConfig())
    return plain


def torchao_nf4(plain):
    packed = pytest.importorskip("torchao.quantization").to_nf4(plain.weight.detach())
    plain.weight = nn.Parameter(packed, requires_grad=False)
    return plain


class Adapted(nn.Module):
    def __init__(self, quantized, inner, outer):
        super().__init__()
        self.base = quantized(nn.Linear(inner, outer, False).requires_grad_(False))
        self.adapter = nn.Sequential(nn.Linear(inner, 4, False), nn.Linear(4, outer, False))

    def forward(self, x):
        return self.base(x) + self.adapter(x)


class Stack(nn.Module):
    def __init__(self, quantized):
        super().__init__()
        sizes = (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)
        self.blocks = nn.ModuleList(
            nn.ModuleList(Adapted(quantized, *each) for each in sizes) for _ in range(3)
        )

    def forward(self, x, is_checkpointed=False):
        def block(up, down, x):
            return x + down(F.silu(up(F.rms_norm(x, [WIDTH]))))

        for pair in self.blocks:
            x = (
                checkpoint(block, *pair, x, use_reentrant=False)
                if is_checkpointed
                else block(*pair, x)
            )
        return x.square().mean()


@pytest.mark.parametrize(
    "quantized",
    [
        bitsandbytes("Linear4bit", quant_type="nf4", compute_dtype=torch.float32),
        slow(bitsandbytes("Linear8bitLt", has_fp16_weights=False)),
        slow(torchao_int8),
        slow(torchao_nf4),
    ],
    ids=["bitsandbytes 4", "bitsandbytes 8", "torchao int8", "torchao nf4"],
)
def test_it_peaks_below_checkpointing_and_holds_no_dequantized_weight(
    quantized, monkeypatch, device, compiler
):
    tile_from(monkeypatch, device, 2**20)
    monkeypatch.setattr(config, "FEWEST_REPEATED_STEPS", 4)
    model, x = Stack(quantized), torch.randn(2048, WIDTH, requires_grad=True)
    peer = memory(lambda: model(x, True), device).peak
    backend = fxpasses.Backend(compiler=compiler, memory_budget="min")
    ours = torch.compile(model, backend=backend)
    assert_same_step(ours, model, (x,))
    assert memory(lambda: ours(x), device).peak <= backend.report.peak_bytes_after < 0.7 * peer
    floats = (each for each in backend.report.graphs[-1].held_after if "float" in each.dtype)
    assert all(sorted(each.example_shape) != [WIDTH, 4 * WIDTH] for each in floats)


def test_an_8_bit_matmul_is_recomputed_with_the_rounding_of_its_input(monkeypatch):
    """A CPU's layer takes this way only in evaluation mode, and a GPU's always."""
    monkeypatch.setattr(config, "FEWEST_REPEATED_STEPS", 4)
    model = Stack(bitsandbytes("Linear8bitLt", has_fp16_weights=False)).eval()
    x = torch.randn(2048, WIDTH, requires_grad=True)
    backend = fxpasses.Backend(compiler="eager", memory_budget="min")
    ours = torch.compile(model, backend=backend)
    assert_same_step(ours, model, (x,))
    loss = ours(x)
    with torch.profiler.profile() as backward:
        loss.backward()
    assert any("int8_scaled_mm" in event.name for event in backward.events())
