import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxpasses
from fxpasses import config

from ..helpers import assert_same_step, check_backend, frozen, leaves, remarks, stock_backend

NAME = "PackSavedTensors"

BITS = {
    "relu": (F.relu, 1),
    "relu6": (lambda x: F.relu6(4 * x), 1),
    "leaky_relu": (F.leaky_relu, 1),
    "clamp": (lambda x: x.clamp(-0.5, 0.5), 1),
    "dropout": (F.dropout, 1),
    "abs": (torch.abs, 2),
}


@pytest.mark.parametrize("name", BITS)
def test_only_bits_are_saved(name):
    function, bits = BITS[name]
    (x,) = leaves((4, 32, 64))
    with torch.no_grad():
        x[0, 0, :4] = torch.tensor([0, torch.nan, torch.inf, -torch.inf])
    # Stock is the reference because at NaN some of its decompositions differ from eager.
    stock = torch.compile(lambda x: function(x) * 3, backend=stock_backend("eager"))
    report = check_backend(lambda x: function(x) * 3, (x,), reference=stock)
    assert report.saved_bytes_after == x.numel() * bits // 8
    assert len(remarks(report, NAME)) == 1


@pytest.mark.parametrize(
    "shape", [(5003,), (4099, 3), (3, 4099), (7, 11, 13, 5), (1, 4096), (257, 17), (2, 1, 3, 1024)]
)
@pytest.mark.parametrize("transposed", [False, True])
def test_any_size_and_layout(shape, transposed):
    x = (
        torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
        if transposed
        else torch.randn(shape)
    )
    report = check_backend(lambda x: x.relu() * 2, (x.requires_grad_(),))
    assert x.numel() / 8 <= report.saved_bytes_after <= x.numel() / 7


@pytest.mark.parametrize(
    ("function", "shape", "bits"),
    [
        (lambda x: F.max_pool2d(x, 2), (2, 8, 32, 64), 2),
        (lambda x: F.max_pool2d(x, 3, 2, 1), (2, 8, 32, 64), 4),
        (lambda x: F.adaptive_max_pool2d(x, 8), (4, 16, 15, 17), 8),
        (lambda x: F.adaptive_max_pool2d(x, 8), (4, 16, 16, 17), 16),
        (lambda x: x.max(1)[0], (32, 4, 32), 2),
        (lambda x: x.sort(0)[0], (64, 32), 8),
        (lambda x: x.topk(512)[0], (2, 70000), 32),
    ],
)
def test_indices_take_the_narrowest_width(function, shape, bits):
    args = leaves(shape)
    report = check_backend(lambda x: function(x) * 2, args)
    assert report.saved_bytes_after == function(*args).numel() * bits // 8


@pytest.mark.needs_both_compilers
def test_symbolic_sizes_compile_once(compiler):
    def function(x):
        return (x - 1).abs() * 2 + x.relu()

    backend = fxpasses.Backend(compiler=compiler)
    compiled = torch.compile(function, backend=backend, dynamic=True)
    for shape in [(32, 16, 20), (33, 7, 19), (2, 3, 5)]:
        assert_same_step(compiled, function, leaves(shape))
    assert len(backend.report.graphs) == 1
    assert remarks(backend.report, NAME)


@pytest.mark.inductor
@pytest.mark.slow
def test_images_under_inductor():
    layers = [nn.Conv2d(3, 20, 3), nn.ReLU(), nn.MaxPool2d(3, 2), nn.Conv2d(20, 24, 1), nn.ReLU6()]
    model = frozen(nn.Sequential(*layers, nn.AvgPool2d(2)))
    report = check_backend(model, leaves((3, 3, 23, 21)), "inductor")
    assert {tensor.dtype for tensor in report.graphs[0].saved_after} == {"int32"}


def test_it_works_alone_on_stocks_choice():
    report = check_backend(lambda x: F.dropout(x) * 2, leaves((64, 64)), passes=[NAME])
    assert (report.saved_bytes_before, report.saved_bytes_after) == (4096, 512)


def test_leaves_a_small_mask_and_a_float():
    assert not remarks(check_backend(lambda x: F.dropout(x).sin(), leaves((8, 8))), NAME)
    assert not remarks(check_backend(lambda x: (x @ x).sin(), leaves((64, 64))), NAME)


def test_declines_a_mask_that_is_returned():
    def function(x):
        mask = torch.rand_like(x) > 0.5
        return x * mask, mask

    (remark,) = remarks(check_backend(function, leaves((64, 64))), NAME, applied=False)
    assert "output too" in remark.reason


def test_declines_a_size_that_depends_on_data():
    def function(x):
        return F.dropout(x[x[:, 0].nonzero()[:, 0]]).sum()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        report = check_backend(function, leaves((64, 64)), fullgraph=True)
    assert "depends on data" in remarks(report, NAME, applied=False)[0].reason


def test_declines_when_the_peak_would_rise(monkeypatch):
    monkeypatch.setattr(config, "NEGLIGIBLE_BYTES", -(2**30))
    report = check_backend(lambda x: x.relu() * 2, leaves((64, 256)), passes=[NAME])
    assert [r.reason for r in report.remarks] == ["packing would raise the peak"]
    assert [tensor.dtype for tensor in report.graphs[0].saved_after] == ["bool"]
