import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ...helpers import check_backend, leaves, remarks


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
@pytest.mark.needs_both_compilers
def test_unpacked_indices_reach_the_kernel_contiguous(case, compiler):
    function, args = case()
    assert remarks(check_backend(function, args, compiler), "PackSavedTensors")


@pytest.mark.inductor
def test_with_symbolic_sizes():
    function, args = fractional_after_convolution()
    check_backend(function, args, "inductor", dynamic=True)


@pytest.mark.inductor
@pytest.mark.slow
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


@pytest.mark.inductor
@pytest.mark.parametrize("trains_table", [True, False])
def test_bags_of_rows_that_inductor_lays_out_as_columns(trains_table):
    def function(table, weights, features, starts):
        ids, offsets = features.t().contiguous(), starts.t().contiguous()
        # So much work that Inductor stores them, laid out like the inputs. The offsets come back.
        for salt in range(30):
            ids, offsets = (ids * 5 + salt) % 9, (offsets * 5) % 6
        return sum(
            F.embedding_bag(row, table, bounds, mode="sum", per_sample_weights=weights)
            for row, bounds in zip(ids, offsets, strict=True)
        )

    table, weights = leaves((9, 4), (6,))
    features, starts = torch.randint(9, (6, 2)), torch.tensor([[0, 0], [2, 1], [4, 5]])
    args = table.requires_grad_(trains_table), weights, features, starts
    check_backend(function, args, "inductor")
