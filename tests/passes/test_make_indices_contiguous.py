import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ..helpers import check_backend, leaves, remarks


def unbatched_volume():
    return lambda x: F.adaptive_max_pool3d(x, (None,) * 3), leaves((16, 16, 4, 5))


def fractional_after_convolution():
    samples = torch.rand(2, 128, 2)
    pool = nn.FractionalMaxPool2d(2, (5, 5), _random_samples=samples)
    return nn.Sequential(nn.Conv2d(128, 128, 1), pool), leaves((2, 128, 8, 8))


def fractional_channels_last_volume():
    # Inductor and eager take the three samples in different orders.
    samples = torch.rand(2, 16, 1).repeat(1, 1, 3)
    pool = nn.FractionalMaxPool3d(2, (4, 4, 4), _random_samples=samples)
    return lambda x: pool(x.movedim(-1, 1)), leaves((2, 6, 6, 6, 16))


CASES = [unbatched_volume, fractional_after_convolution, fractional_channels_last_volume]


@pytest.mark.parametrize("case", CASES)
def test_unpacked_indices_reach_the_kernel_contiguous(case, compiler):
    function, args = case()
    assert remarks(check_backend(function, args, compiler), "PackSavedTensors")


@pytest.mark.inductor
def test_with_symbolic_sizes():
    function, args = fractional_after_convolution()
    check_backend(function, args, "inductor", dynamic=True)


@pytest.mark.inductor
def test_inside_a_branch():
    model, (x,) = fractional_after_convolution()
    model.requires_grad_(False)

    def function(x, flag):
        return torch.cond(flag, lambda x: model(x).sin(), lambda x: model(x).cos(), (x,))

    args = x, torch.tensor(True)
    check_backend(function, args, "inductor", reference=lambda x, _: model(x).sin())


@pytest.mark.inductor
def test_a_backward_that_is_part_of_a_graph_without_gradients():
    model, (x,) = fractional_after_convolution()
    model.requires_grad_(False)
    gradient = torch.func.grad(lambda x: model(x).sin().sum())
    actual = torch.compile(gradient, backend="fxpasses")(x.detach())
    torch.testing.assert_close(actual, gradient(x.detach()), rtol=1e-4, atol=1e-4)
