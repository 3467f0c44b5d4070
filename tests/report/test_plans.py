"""What a report says of a budget."""

import functools
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxpasses
from benchmarks.measure import peak_of

from ..helpers import line_of

GIB = 2**30


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.up = nn.Linear(width, 3 * width), nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return x + self.down(F.gelu(self.up(x)))


def explained(budget, width, length, blocks=6, device=None):
    with torch.device(device or torch.get_default_device()):
        model = nn.Sequential(*(Block(width) for _ in range(blocks))).bfloat16()
        x, labels = torch.zeros(4, length, width).bfloat16(), torch.zeros(4 * length).long()

    def loss(x):
        return F.cross_entropy(model(x).flatten(0, 1), labels)

    return fxpasses.explain(loss, (x,), memory_budget=budget)


@functools.cache
def on_meta(budget):
    """Its scores alone would take a terabyte."""
    return explained(budget, 4096, 32768, device="meta")


def test_a_model_on_the_meta_device_is_sized_with_fused_attention():
    report = on_meta("40 GiB")
    assert 20 * GIB < report.peak_bytes_after <= 40 * GIB < report.peak_bytes_before < 150 * GIB
    peaks, times = zip(*((way.peak_bytes, way.time) for way in report.tradeoffs), strict=True)
    assert list(peaks) == sorted(peaks)
    assert list(times) == sorted(times, reverse=True)
    assert 1.1 < times[0] < 1.7
    assert times[-1] == 1
    assert report.saved_bytes_after < report.peak_bytes_after


def test_torchs_own_attention_layer_is_sized_with_fused_attention_too():
    with torch.device("meta"):
        layer = nn.TransformerEncoderLayer(256, 4, 512, batch_first=True).bfloat16()
        x = torch.empty(2, 32768, 256).bfloat16()
    scores = 2 * 4 * 32768**2 * x.itemsize
    assert fxpasses.explain(lambda x: layer(x).sum(), (x,)).peak_bytes_before < scores / 10


def test_an_ample_budget_recomputes_nothing():
    with torch.device("meta"):
        blocks = [
            nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)) for _ in "abc"
        ]
        model, x = nn.Sequential(*blocks), torch.empty(2**16, 256)
    report = fxpasses.explain(lambda x: model(x).sum(), (x,), memory_budget="1TB")
    assert not any("budget" in tensor.fate for tensor in report.graphs[0].saved_before)
    assert report.tradeoffs[0].peak_bytes < report.peak_bytes_after / 2


def test_the_text_tells_the_price_and_what_is_repeated():
    text = str(on_meta("40 GiB"))
    assert "Budget 40.0 GiB: fits in" in text
    assert text.count("<- chosen") == 1
    assert len(text.splitlines()) < 40
    full = on_meta("40 GiB").format(full=True)
    assert line_of(Block, "self.up(x)") in full.partition("to meet the budget")[2]


def test_a_plan_is_stored_in_version_1(tmp_path):
    on_meta("40 GiB").save(path := tmp_path / "report.json")
    assert json.loads(path.read_text())["format_version"] == 1
    assert fxpasses.Report.load(path) == on_meta("40 GiB")


def test_a_budget_that_cannot_be_met_is_told_and_not_raised():
    report = explained("1 kb", 64, 64, blocks=1)
    least = report.tradeoffs[0].peak_bytes
    assert report.peak_bytes_after == least
    assert "does not fit" in str(report)
    assert f"memory_budget={least}" in str(report)
    assert sum(share.nbytes for share in report.graphs[0].plan.at_peak) == least


def test_a_step_of_several_graphs_is_planned_whole_and_its_run_saves_nothing(device):
    def loss(x):
        for layer in layers:
            x = layer(x)
        return x.sum()

    @torch.compiler.disable(recursive=False)
    def outer(x):
        return sum(map(loss, [x] * 8))

    layers, x, reports = [nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 8)], torch.randn(512, 8), []
    wide = 512 * 512 * 4

    def run():
        reports.append(fxpasses.explain(lambda x: outer(x), (x,), memory_budget="1GB"))

    assert peak_of(run, device) < 4 * wide
    assert reports[0].tradeoffs[0].peak_bytes < 4 * wide < 8 * wide < reports[0].peak_bytes_after


def test_a_backend_reports_its_latest_step():
    model = nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 8))
    backend = fxpasses.Backend(compiler="eager", memory_budget="1GB")
    compiled, peaks = torch.compile(model, backend=backend, dynamic=True), []
    for rows in (100, 1000):
        compiled(torch.randn(rows, 8)).sum().backward()
        peaks.append(backend.report.peak_bytes_after)
    assert peaks[1] == pytest.approx(10 * peaks[0], rel=0.15)


def test_a_budget_needs_inputs():
    program = torch.export.export(nn.Linear(2, 2), (torch.ones(2),))
    with pytest.raises(fxpasses.FxPassesError, match="needs example inputs"):
        fxpasses.explain(program, memory_budget="min")


def test_a_single_segment_is_counted_in_numbers():
    model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64))
    x = torch.randn(2048, 64)
    report = fxpasses.explain(lambda x: model(x).sum(), (x,), memory_budget="min")
    assert "Of 1 segment(s): 1 recomputed whole" in str(report)


def test_a_model_that_returns_its_logits_is_planned():
    with torch.device("meta"):
        head, x = nn.Linear(256, 65536), torch.empty(8192, 256, requires_grad=True)
        labels = torch.zeros(8192).long()

    def loss_and_logits(x):
        logits = head(x.sin())
        return F.cross_entropy(logits, labels), logits

    report = fxpasses.explain(loss_and_logits, (x,), memory_budget="min")
    assert 2 * GIB < report.peak_bytes_after < 3 * GIB  # The logits take two.


def test_a_host_shortens_a_long_step_and_the_report_tells_what_it_offloads(tmp_path):
    with torch.device("meta"):
        layers = (
            torch.nn.TransformerEncoderLayer(4096, 32, 4096, 0.0, batch_first=True)
            for _ in range(6)
        )
        model, x = torch.nn.Sequential(*layers).bfloat16(), torch.empty(1, 32768, 4096).bfloat16()
    report = fxpasses.explain(lambda: model(x).sum(), (), memory_budget="8GB", host_budget="16GiB")
    plan = report.graphs[-1].plan
    assert plan.fits
    assert 0 < plan.host.peak_bytes == max(plan.host.live.forward) <= plan.host.limit == 2**34
    assert plan.host.live.backward[-1] < plan.host.live.backward[0]
    assert plan.chosen.time < 1.1  # Recomputing attention would take 1.2.
    assert sum(share.nbytes for share in plan.at_peak) == plan.chosen.peak_bytes
    assert "is offloaded to the host" in report.format(full=True)
    line = f"{plan.host.hidden_share:.0%} of the copying is hidden"
    assert line in str(report)
    report.save(tmp_path / "report.html")
    assert all(text in (tmp_path / "report.html").read_text() for text in (line, 'id="host"'))
    report.save(tmp_path / "report.json")
    assert fxpasses.Report.load(tmp_path / "report.json").graphs[-1].plan == plan
