import pytest
import torch
from torch import nn

import fxpasses

from ..helpers import check_backend, leaves, remarks

NAME = "SaveOriginalWeights"


def test_autocast_saves_no_cast_weight(device):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    with torch.autocast(device, torch.bfloat16):
        report = check_backend(model, leaves((3, 64)), passes=[NAME])
    assert report.saved_bytes_before - report.saved_bytes_after == 2 * 64 * 64 * 2
    assert len(remarks(report, NAME)) == 2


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


def test_a_weight_updated_before_backward_is_an_error(device, compiler):
    model = nn.Conv2d(4, 4, 3)
    with torch.autocast(device, torch.bfloat16):
        out = torch.compile(model, backend=fxpasses.Backend(None, compiler))(*leaves((1, 4, 5, 5)))
    with torch.no_grad():
        model.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
