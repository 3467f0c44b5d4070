import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import fxpasses
from fxpasses import PruneSavedInputs

from ..helpers import assert_same_step, check_backend, export, frozen, leaves, remarks

NAME = "PruneSavedInputs"
IMAGE, VOLUME = (2, 4, 9, 8), (2, 4, 6, 5, 7)

UNREAD = {
    "conv1d": (lambda: frozen(nn.Conv1d(4, 4, 3)), (2, 4, 9)),
    "conv2d": (lambda: frozen(nn.Conv2d(4, 6, 3, stride=2, groups=2)), IMAGE),
    "conv3d": (lambda: frozen(nn.Conv3d(4, 4, 3)), VOLUME),
    "bias_only_conv": (lambda: frozen(nn.Conv2d(4, 4, 3), "bias"), IMAGE),
    "conv_transpose": (lambda: frozen(nn.ConvTranspose2d(4, 4, 2, 2)), IMAGE),
    "avg_pool2d": (lambda: nn.AvgPool2d(3, 2), IMAGE),
    "avg_pool3d": (lambda: nn.AvgPool3d(2), VOLUME),
    "adaptive_avg_pool2d": (lambda: nn.AdaptiveAvgPool2d(5), IMAGE),
    "adaptive_max_pool2d": (lambda: nn.AdaptiveMaxPool2d(5), IMAGE),
    "replication_pad": (lambda: nn.ReplicationPad2d(1), IMAGE),
}


def after_matmul(layer):
    """The layer's input is an activation that backward cannot rebuild."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def forward(self, x):
            return self.layer(x @ torch.ones(x.size(-1), x.size(-1)).triu())

    return Model()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", UNREAD)
def test_the_input_is_no_longer_saved(name, dynamic):
    build, shape = UNREAD[name]
    args = leaves(shape)
    report = check_backend(
        after_matmul(build()), args, passes=[PruneSavedInputs()], dynamic=dynamic
    )
    assert report.saved_bytes_before - report.saved_bytes_after == args[0].nbytes
    assert [remark.module for remark in remarks(report, NAME)] == ["layer"]


@pytest.mark.inductor
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.slow
def test_under_inductor(dynamic):
    layers = [UNREAD[name][0]() for name in ("bias_only_conv", "replication_pad", "conv_transpose")]
    model = nn.Sequential(*layers, nn.AdaptiveMaxPool2d(7), nn.AdaptiveAvgPool2d(3))
    report = check_backend(model, leaves(IMAGE), "inductor", [PruneSavedInputs()], dynamic=dynamic)
    assert [tensor.dtype for tensor in report.graphs[0].saved_after] == ["int64"]


def test_a_trainable_convolution_keeps_its_input():
    report = check_backend(after_matmul(nn.Conv2d(4, 4, 3)), leaves(IMAGE), passes=[NAME])
    assert report.saved_bytes_after == report.saved_bytes_before
    assert not remarks(report, NAME)
    assert any("needs `input`" in remark.reason for remark in remarks(report, NAME, False))


def test_no_stand_in_for_a_tensor_that_is_saved_anyway():
    report = check_backend(lambda x: F.avg_pool2d(x, 2).sum() + x.sin().sum(), leaves(IMAGE))
    assert not remarks(report, NAME)
    assert "needs its values" in remarks(report, NAME, False)[0].reason


def test_a_stand_in_adds_no_guard_on_sizes():
    model = after_matmul(nn.ReplicationPad2d(1))
    backend = fxpasses.Backend([PruneSavedInputs()], "eager")
    compiled = torch.compile(model, backend=backend, dynamic=True)
    for shape in [(2, 3, 4, 5), (6, 2, 7, 3)]:
        assert_same_step(compiled, model, leaves(shape))
    assert len(backend.report.graphs) == 1


def test_a_joint_graph_from_make_fx():
    def joint(x, gradient):
        out = F.avg_pool2d(x * 2, 2)
        return out, torch.autograd.grad(out, x, gradient)[0]

    args = (*leaves(IMAGE), torch.randn(2, 4, 4, 4))
    graph = make_fx(joint)(*args)
    report = fxpasses.explain(graph)
    assert (report.saved_bytes_before, report.saved_bytes_after) == (args[0].nbytes, 0)
    torch.testing.assert_close(fxpasses.apply(graph)(*args), joint(*args))


def test_a_forward_only_graph_says_how_to_get_the_saving():
    report = fxpasses.explain(export(frozen(nn.Conv2d(4, 4, 3)), leaves(IMAGE)))
    (remark,) = remarks(report, NAME, False)
    assert "forward-only" in remark.reason
    assert 'backend="fxpasses"' in remark.reason
