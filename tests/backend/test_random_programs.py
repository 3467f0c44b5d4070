"""Small random networks, with random parts frozen, against eager."""

from unittest import mock

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fxpasses import Backend
from fxpasses.config import CPU

from ..helpers import Wrap, step

WIDTH = 4


def function(body):
    return lambda: Wrap(body)


class OverChannels(nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def attend(x):
    rows = x.flatten(2)
    return ((rows @ rows.mT).softmax(-1) @ rows).view_as(x)


def write_through_a_view(x):
    x = x.clone()
    x[:, 1:3].mul_(2).transpose(2, 3).relu_()
    return x


# Each keeps the batch and the channels, and takes any height and width.
LAYERS = {
    "conv": lambda: nn.Conv2d(WIDTH, WIDTH, 3, padding=1),
    "strided conv": lambda: nn.Conv2d(WIDTH, WIDTH, 3, 2, 2, 2, groups=2, bias=False),
    "transposed conv": lambda: nn.ConvTranspose2d(WIDTH, WIDTH, 2),
    "max pool": lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True),
    "overlapping max pool": lambda: nn.MaxPool2d(2, 1, 1),
    "average pool": lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=False),
    "adaptive pool": lambda: nn.AdaptiveMaxPool2d(3),
    "upsample": lambda: nn.Upsample((5, 6), mode="bilinear"),
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "prelu": lambda: nn.PReLU(WIDTH),
    "hardtanh": nn.Hardtanh,
    "dropout": lambda: nn.Dropout(0.3),
    "abs": function(torch.abs),
    "batch norm": lambda: nn.BatchNorm2d(WIDTH),
    "frozen batch norm": lambda: nn.BatchNorm2d(WIDTH).eval(),
    # Eager's kernel crashes on a channels-last input that takes no gradient.
    "group norm": lambda: nn.Sequential(Wrap(lambda x: x.contiguous()), nn.GroupNorm(2, WIDTH)),
    "layer norm": lambda: OverChannels(nn.LayerNorm(WIDTH)),
    "linear": lambda: OverChannels(nn.Linear(WIDTH, WIDTH)),
    "linear, relu_": lambda: OverChannels(nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True)),
    "attention": function(attend),
    "transpose": function(lambda x: x.transpose(2, 3)),
    "slice": function(lambda x: x[:, :, ::2]),
    "expand": function(lambda x: x[:, :1].expand_as(x)),
    "reshape": function(lambda x: x.reshape(*x.shape[:2], x.size(3), x.size(2))),
    "channels last": function(lambda x: x.contiguous(memory_format=torch.channels_last)),
    "sigmoid_": function(lambda x: (x * 2).sigmoid_()),
    "leaky_relu_": function(lambda x: F.leaky_relu_(x + 0.1)),
    "write through a view": function(write_through_a_view),
}


class Program(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.layers = nn.ModuleList(LAYERS[name]() for name, _, _ in steps)
        self.roles = [role for _, role, _ in steps]
        for layer, (_, _, trained) in zip(self.layers, steps, strict=True):
            for parameter, is_trained in zip(layer.parameters(), trained, strict=False):
                parameter.requires_grad_(is_trained)

    def forward(self, x):
        results = []
        for layer, role in zip(self.layers, self.roles, strict=True):
            y = layer(x)
            if role == "residual" and y.shape == x.shape:
                y = y + x
            elif role == "gate" and y.shape == x.shape:
                y = y * x
            elif role == "output":
                results.append(y)
            x = y
        return x, results


STEP = st.tuples(
    st.sampled_from(list(LAYERS)),
    st.sampled_from(["plain", "plain", "residual", "gate", "output"]),
    st.tuples(st.booleans(), st.booleans()),
)


@settings(max_examples=12)
@given(st.lists(STEP, min_size=3, max_size=7), st.booleans(), st.integers(5, 9))
def test_outputs_and_gradients_are_eagers(steps, input_is_trained, height):
    torch.compiler.reset()
    torch.manual_seed(0)
    model = Program(steps).double()
    args = (torch.randn(3, WIDTH, height, 6, dtype=torch.float64, requires_grad=input_is_trained),)
    with mock.patch.object(
        CPU, "smallest_packed_bytes", 1
    ):  # So that these small masks are packed.
        actual = step(torch.compile(model, backend=Backend(compiler="eager"), fullgraph=True), args)
    torch.testing.assert_close(actual, step(model, args), rtol=1e-7, atol=1e-7)
