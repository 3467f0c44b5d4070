import pytest
import torch
from torch import nn

from ..helpers import check_backend, frozen, leaves, remarks

NAME = "TransposeFrozenConvolutions"
IMAGE = (2, 4, 11, 10)

LAYERS = {
    "1d": (lambda: nn.Conv1d(4, 6, 3, stride=3), (2, 4, 13)),
    "same": (lambda: nn.Conv2d(4, 6, 3, padding="same", dilation=2), IMAGE),
    "uneven": (lambda: nn.Conv2d(4, 6, (3, 2), stride=(2, 3), padding=(1, 0), groups=2), IMAGE),
    "pointwise": (lambda: nn.Conv2d(4, 6, 1, stride=2), IMAGE),
    "wide_padding": (lambda: nn.Conv2d(4, 4, 2, padding=3, groups=4), IMAGE),
    "unbatched": (lambda: nn.Conv2d(4, 6, 3), IMAGE[1:]),
    "3d": (lambda: nn.Conv3d(4, 6, 2, stride=2), (2, 4, 5, 4, 5)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2), IMAGE),
}


def backward_of(report):
    (snapshot,) = report.graphs[0].snapshots
    return snapshot.after


@pytest.mark.parametrize("trainable", [(), ("bias",)])
@pytest.mark.parametrize("name", LAYERS)
def test_backward_has_no_kernel_that_takes_the_input(name, trainable):
    build, shape = LAYERS[name]
    report = check_backend(frozen(build(), *trainable), leaves(shape), passes=[NAME])
    assert "convolution_backward" not in backward_of(report)


@pytest.mark.inductor
def test_under_inductor():
    layers = [LAYERS["uneven"][0](), nn.ReLU(), nn.ConvTranspose2d(6, 4, 3, 2, output_padding=1)]
    report = check_backend(frozen(nn.Sequential(*layers), "0.bias"), leaves(IMAGE), "inductor")
    assert len(remarks(report, NAME)) == 2


def test_leaves_a_trainable_weight():
    assert not check_backend(nn.Conv2d(4, 6, 3), leaves(IMAGE), passes=[NAME]).remarks


@pytest.mark.parametrize(
    ("layer", "shape", "dynamic"),
    [
        (lambda: nn.Conv2d(4, 6, 3, stride=2), IMAGE, True),
        (lambda: nn.ConvTranspose2d(4, 6, 3, output_padding=1, dilation=2), IMAGE, False),
        (lambda: nn.Conv2d(4, 6, 3), (0, 4, 5, 5), False),
    ],
)
def test_declines_where_the_shape_is_not_certain(layer, shape, dynamic):
    report = check_backend(frozen(layer()), leaves(shape), dynamic=dynamic)
    assert len(remarks(report, NAME, applied=False)) == 1
    assert len(remarks(report, "PruneSavedInputs")) == 1


def test_a_symbolic_batch_is_no_obstacle():
    (x,) = leaves(IMAGE)
    torch._dynamo.mark_dynamic(x, 0)
    assert remarks(check_backend(frozen(nn.Conv2d(4, 6, 3, stride=2)), (x,)), NAME)


def test_a_frozen_batch_norms_factor_moves_to_the_weight():
    model = frozen(nn.Sequential(nn.Conv2d(4, 6, 3, groups=2), nn.BatchNorm2d(6).eval()))
    model[1].weight.normal_()
    after = backward_of(check_backend(model, leaves(IMAGE), passes=[NAME]))
    assert "float32[6, 2, 3, 3] = mul" in after
    assert "= convolution(tangents_1," in after
