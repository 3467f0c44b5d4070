import pytest
import torch
from torch import nn

import fxpasses

from ...helpers import Wrap, check_backend, leaves, remarks, slow

NAME = "KeepComplexLayouts"


def squared_pairs(x):
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * pairs).flatten(-2) + x


@pytest.mark.inductor
@pytest.mark.parametrize("first", [nn.Identity, slow(lambda: nn.Conv2d(8, 8, 3, padding=1))])
def test_complex_pairs_before_a_convolution(first):
    model = nn.Sequential(first(), Wrap(squared_pairs), nn.Conv2d(8, 8, 3, padding=1))
    assert remarks(check_backend(model, leaves((2, 8, 4, 4)), "inductor"), NAME)


@pytest.mark.parametrize("model", [lambda: Wrap(squared_pairs), lambda: nn.Conv2d(8, 8, 3)])
def test_either_alone_is_left_to_inductor(model):
    assert not remarks(fxpasses.explain(model(), leaves((2, 8, 4, 4))), NAME)
