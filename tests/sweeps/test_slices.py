"""A fixed slice of each sweep: the operators that once failed, and a few of every kind."""

import pytest

from . import views

OPERATORS = ["stft", "zeros_like", "index_select", "matrix_exp", "nn.functional.batch_norm"]
OPERATORS += ["view_as_complex", "roll", "nn.functional.max_pool2d", "linalg.qr", "tril"]


def test_a_view_after_each_operator(device):
    if device != "cpu":
        pytest.skip("the sweep samples on the CPU")
    verdicts = dict(views.sweep(OPERATORS, "eager"))
    assert {name: v for name, v in verdicts.items() if v.startswith(("FAILED", "refused"))} == {}
    assert sum(verdict.startswith("right") for verdict in verdicts.values()) >= 20
