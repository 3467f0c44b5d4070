import pytest
import torch
from torch import nn

from benchmarks.measure import memory
from fxpasses import Backend
from fxpasses.config import CPU

from ..helpers import assert_same_step, check_backend, frozen, remarks

NAME = "FreeBuffersEarly"


def model():
    """The first wide result is dead while the second is made, and has the third one's size."""
    layers = []
    for width in (1024, 768, 1024):
        layers += [nn.Linear(16, width), nn.ReLU() if width == 1024 else nn.Identity()]
        layers += [nn.Linear(width, 16)]
    return nn.Sequential(*map(frozen, layers), nn.Linear(16, 1)), (torch.randn(256, 16),)


@pytest.mark.inductor
def test_the_peak_falls(monkeypatch, device):
    def peak(backend):
        torch.compiler.reset()
        compiled = torch.compile(network, backend=backend)
        assert_same_step(compiled, network, args)
        return memory(lambda: compiled(*args).sum(), device).peak

    monkeypatch.setattr(CPU, "caches_allocations", True)
    (network, args), backend = model(), Backend([NAME])
    assert peak(backend) < 0.7 * peak("inductor")
    assert remarks(backend.report, NAME)


def test_it_leaves_the_eager_compiler(monkeypatch):
    monkeypatch.setattr(CPU, "caches_allocations", True)
    assert not remarks(check_backend(*model(), passes=[NAME]), NAME)
