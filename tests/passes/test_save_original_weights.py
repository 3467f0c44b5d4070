import pytest
import torch
from torch import nn

import fxpasses

from ..helpers import assert_same_step, check_backend, leaves, remarks

NAME = "SaveOriginalWeights"


@pytest.mark.parametrize(
    ("width", "budget", "count"), [(256, "1GB", 2), (256, None, 0), (64, "1GB", 0)]
)
def test_only_a_budget_casts_a_weight_again_and_only_a_large_one(width, budget, count, device):
    model, args = (
        nn.Sequential(nn.Linear(width, width), nn.Linear(width, width)),
        leaves((3, width)),
    )
    backend = fxpasses.Backend([NAME], "eager", memory_budget=budget)
    with torch.autocast(device, torch.bfloat16):
        assert_same_step(torch.compile(model, backend=backend), model, args)
    assert len(remarks(backend.report, NAME)) == count
    casts = [t for t in backend.report.graphs[0].saved_after if t.nbytes == 2 * width * width]
    assert len(casts) == 2 - count


def test_leaves_a_cast_that_backward_does_not_read(device):
    with torch.autocast(device, torch.bfloat16):
        assert not check_backend(nn.Linear(8, 8), (torch.randn(3, 8),), passes=[NAME]).remarks


@pytest.mark.inductor
def test_a_convolution_saves_the_weight_itself():
    model, args = (
        nn.Sequential(nn.Conv2d(64, 128, 3), nn.Conv2d(128, 128, 3)),
        leaves((1, 64, 6, 6)),
    )

    def saved_addresses(backend):
        torch.compiler.reset()
        out = torch.compile(model, backend=backend)(*args)
        return {tensor.data_ptr() for tensor in out.grad_fn.saved_tensors}

    originals = {model[0].weight.data_ptr(), model[1].weight.data_ptr(), args[0].data_ptr()}
    assert originals <= saved_addresses(fxpasses.Backend([NAME]))
    assert not originals & saved_addresses("inductor")
    check_backend(model, args, "inductor", [NAME])
