import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from fxpasses.per_sample.tracing.unfold_convolution_gradients import UnfoldConvolutionGradients

from ..helpers import aten, count, frozen, remarks
from ..per_sample.reference import assert_exact, check, is_batched

NAME = "UnfoldConvolutionGradients"
CONVOLUTIONS = [nn.Conv1d, nn.Conv2d, nn.Conv3d]
TRANSPOSED = [nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d]


@settings(max_examples=20)
@given(st.data(), st.integers(1, 3), st.booleans(), st.sampled_from([1, 2, 4]))
def test_alone_it_gives_the_kernels_gradient(data, dims, transposed, groups):
    def draw(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * dims))

    options = {"stride": draw(1, 3), "padding": draw(0, 2), "dilation": draw(1, 2)}
    if transposed:
        options["output_padding"] = extra = draw(0, 2)
        limits = map(max, options["stride"], options["dilation"])
        assume(all(e < limit for e, limit in zip(extra, limits, strict=True)))
    kind = (TRANSPOSED if transposed else CONVOLUTIONS)[dims - 1]
    layer = kind(4, 8, draw(1, 3), groups=groups, bias=False, **options).double()

    def gradient(weight, x):
        output = torch.func.functional_call(layer, {"weight": weight}, x)
        return torch.autograd.grad(output.sin().sum(), weight)

    args = layer.weight, torch.randn(2, 4, *draw(5, 7), dtype=torch.float64)
    result = UnfoldConvolutionGradients()(make_fx(gradient, tracing_mode="fake")(*args))
    assert result.modified
    assert count(result.graph_module, aten.convolution_backward.default) == 0
    assert_exact(result.graph_module(*args), gradient(*args))


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_every_padding_mode(dims, mode):
    kind = CONVOLUTIONS[dims - 1]
    model = nn.Sequential(
        kind(2, 4, 3, stride=2, padding=1, padding_mode=mode),
        nn.Tanh(),
        kind(4, 4, 2, padding="same", dilation=3, groups=2, padding_mode=mode),
    )
    report = check(model, torch.randn(4, 2, *[5] * dims))
    assert {remark.module for remark in remarks(report, NAME)} == {"0", "2"}
    assert is_batched(report)


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_transposed(dims):
    kind = TRANSPOSED[dims - 1]
    model = nn.Sequential(kind(2, 4, 2), nn.Tanh(), kind(4, 6, 3, 2, 1, 1, groups=2, dilation=2))
    assert len(remarks(check(model, torch.randn(4, 2, *[3] * dims)), NAME)) == 2


def test_a_frozen_weight_is_left():
    model = nn.Sequential(frozen(nn.Conv1d(2, 2, 3), "bias"))
    assert check(model, torch.randn(4, 2, 5)).remarks == []
