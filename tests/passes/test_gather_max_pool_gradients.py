import pytest
import torch
from torch import nn

import fxpasses

from ..helpers import check_backend, leaves, remarks

NAME = "GatherMaxPoolGradients"


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shape", [(2, 3, 11, 8), (3, 7, 9)])
@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool2d(2),
        nn.MaxPool2d(3, 2, 1),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.MaxPool2d((2, 4), (3, 1), (1, 2)),
        nn.MaxPool2d(2, 3, return_indices=True),
        nn.MaxPool2d(6, 3, 2),  # Too large a window for Inductor's offsets.
    ],
    ids=str,
)
def test_gathers(pool, shape, dynamic):
    # Rounding makes ties, where only the first maximum may get the gradient.
    x = torch.randn(shape).round().requires_grad_()
    assert len(remarks(check_backend(pool, (x,), passes=[NAME], dynamic=dynamic), NAME)) == 1


def test_compares_offsets_without_making_indices():
    names = []

    class Watch(fxpasses.Pass):
        stage = "joint"

        def rewrite(self, graph_module):
            graph_module.graph.eliminate_dead_code()
            names.extend(str(node.target) for node in graph_module.graph.nodes)
            return True

    check_backend(nn.MaxPool2d(3, 2, 1), leaves((2, 3, 9, 9)), passes=[NAME, Watch()])
    assert any("with_offsets" in name for name in names)
    assert not any("offsets_to_indices" in name for name in names)


@pytest.mark.inductor
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.slow
def test_channels_last_under_inductor(dynamic):
    x = torch.randn(2, 16, 9, 12).contiguous(memory_format=torch.channels_last).requires_grad_()
    assert remarks(check_backend(nn.MaxPool2d(3, 2, 1), (x,), "inductor", dynamic=dynamic), NAME)


@pytest.mark.parametrize("pool", [nn.MaxPool2d(2, dilation=2), nn.MaxPool2d(3, 1)], ids=str)
def test_leaves_dilation_and_much_overlap(pool):
    assert not check_backend(pool, leaves((2, 3, 9, 9)), passes=[NAME]).remarks
