"""The bound under reduced matmul precision, which is simulated here."""

import contextlib

import pytest
import torch
from torch import nn

from fxpasses import FxPassesError, clipped_grad_sum
from fxpasses.ops.dispatch import EagerMode

backends = torch.backends
LEVELS = backends, backends.cuda.matmul, backends.mkldnn.matmul

SETTINGS = {
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "cuda": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "mkldnn": lambda: setattr(backends.mkldnn.matmul, "fp32_precision", "bf16"),
    "everything": lambda: setattr(backends, "fp32_precision", "tf32"),
}


@pytest.fixture(autouse=True)
def default_precision_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")
    for level in LEVELS:
        level.fp32_precision = "none"


def settings():
    found = [level.fp32_precision for level in LEVELS]
    with contextlib.suppress(RuntimeError):  # Where the old setting and the new disagree.
        found.append(torch.get_float32_matmul_precision())
    return found


def is_reduced():
    return any(level.fp32_precision in ("tf32", "bf16") for level in LEVELS[1:])


class SimulatedTF32(EagerMode):
    def call(self, op, args, kwargs):
        if op in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default) and is_reduced():
            args = [((t.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) for t in args]
        return op(*args, **kwargs)


def difference(output, target):
    return (output[0, 0] - output[0, 1]).sum()


@pytest.mark.parametrize("name", SETTINGS)
def test_the_bound_holds_and_the_setting_stays(name):
    samples = torch.randn(20, 1, 1, 64) * 100 + torch.randn(20, 1, 2, 64)
    function = clipped_grad_sum(nn.Linear(64, 64, bias=False), difference, 0.01, compiler="eager")
    expected = [function(x)["weight"] for x in samples]
    SETTINGS[name]()
    before = settings()
    with SimulatedTF32():
        found = [function(x)["weight"] for x in samples]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert max(total.norm() for total in found) <= 0.01
    assert settings() == before


def test_an_inherited_setting_is_still_inherited_after_an_error():
    backends.fp32_precision = "tf32"
    with pytest.raises(FxPassesError, match="one number"):
        clipped_grad_sum(nn.Linear(2, 2), lambda output, _: output, 1.0)(torch.ones(1, 2))
    assert is_reduced()
    backends.fp32_precision = "ieee"
    assert not is_reduced()


@pytest.mark.inductor
def test_generated_code_under_a_reduced_setting():
    model, x = nn.Linear(64, 64, bias=False), torch.randn(2, 2, 64)
    expected = clipped_grad_sum(model, difference, 0.01, compiler="eager")(x)
    torch.set_float32_matmul_precision("medium")
    before = settings()
    torch.testing.assert_close(clipped_grad_sum(model, difference, 0.01)(x), expected)
    assert settings() == before
