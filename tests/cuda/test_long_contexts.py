"""Attention's kernels and the allocator on CUDA. These read no values, so they can be simulated."""

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fxpasses
from benchmarks.measure import memory, peak_of
from fxpasses.runtime.attention.cover import MaskTile, TileKind
from fxpasses.runtime.attention.loops import Attention, Pieces
from fxpasses.runtime.attention.mask import Mask, MaskProgram, MaskStep

pytestmark = pytest.mark.inductor
LENGTH = 8191


@pytest.fixture(autouse=True)
def only_on_cuda(device):
    if device != "cuda":
        pytest.skip("it needs CUDA, real or simulated")


@pytest.mark.parametrize("kind", [TileKind.CAUSAL, TileKind.DENSE, TileKind.MASKED])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("key_heads", "width"), [(8, 128), (32, 64), (1, 256)])
def test_attention_takes_no_more_than_it_says(kind, dtype, key_heads, width):
    heads = 4 if key_heads == 1 else 32
    query, gradient, result = torch.empty(3, 2, heads, LENGTH, width, dtype=dtype)
    key, value = torch.empty(2, 2, key_heads, LENGTH, width, dtype=dtype)
    program = MaskProgram([[3], [2]], [MaskStep("le", ["0", "1"], "bool")], 1).text()
    mask, sums = (
        Mask(program, [torch.arange(LENGTH)] * 2, query.device),
        torch.empty(query.shape[:3]),
    )
    rows = range(0, LENGTH, 1024 if kind is TileKind.MASKED else LENGTH)
    tiles = [MaskTile(-1, n, min(LENGTH, n + rows.step), 0, LENGTH, kind) for n in rows]
    attention = Attention(query, key, value, sums[..., None].to(dtype), mask, tiles, None)
    into = [torch.empty_like(each) for each in (query, key, value, attention.sinks)]
    halves = (
        lambda: attention.forward(result, sums),
        lambda: attention.backward(gradient, result, sums, into),
    )
    for is_backward, half in enumerate(halves):
        assert peak_of(half, "cuda") <= Pieces(query, key, mask, is_backward=is_backward).nbytes


def test_flex_attention_is_recomputed():
    layers = nn.ModuleList(nn.Linear(1024, 3072) for _ in range(6)).bfloat16()
    x, mask = (
        torch.randn(1, 8192, 1024).bfloat16(),
        create_block_mask(lambda b, h, i, j: i >= j, None, None, 8192, 8192),
    )

    def loss():
        hidden = x
        for layer in layers:
            heads = layer(hidden).view(1, -1, 3, 8, 128).permute(2, 0, 3, 1, 4)
            hidden = hidden + flex_attention(*heads, block_mask=mask).transpose(1, 2).flatten(2)
        return hidden.float().square().mean()

    backend = fxpasses.Backend(memory_budget="min")
    compiled = torch.compile(loss, backend=backend)
    compiled().backward()
    used = memory(compiled, "cuda")
    assert used.held < 8 * x.nbytes and used.peak <= backend.report.peak_bytes_after
    assert backend.report.tradeoffs[0].time > 1.2
