"""Budgets as people type them."""

import numpy as np
import pytest

from fxpasses import FxPassesError
from fxpasses.planning.budget import parse_budget


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *((text, 8 * 10**9) for text in ("8GB", "8 gb", " 8g\n", "\ufeff8\u00a0GB", "8e9")),
        *((number, 8 * 10**9) for number in (8e9, np.int64(8e9), "8_000_000_000 bytes")),
        ("7.5 GiB", 15 * 2**29),
        ("512mb", 512 * 10**6),
        (".5Ki", 512),
        ("8 bytes", 8),
        (" MIN ", "min"),
        (None, None),
    ],
)
def test_a_budget_as_it_is_typed(value, expected):
    assert parse_budget(value) == expected


@pytest.mark.parametrize(
    "value", ["", "lots", "8 GBs", "-1GB", "50%", 0, -1, 0.5, True, float("nan"), float("inf"), [1]]
)
def test_anything_else_is_shown_the_forms(value):
    with pytest.raises(FxPassesError, match=r'"8GB", "7.5 GiB" or "512mb", or "min" or "auto"'):
        parse_budget(value)


@pytest.mark.parametrize("value", [8, "8", 7.5, " 80 ", 512])
def test_a_small_number_lacks_its_unit(value):
    with pytest.raises(FxPassesError, match="a unit is probably missing"):
        parse_budget(value)


def test_a_comma_is_ambiguous():
    with pytest.raises(FxPassesError, match="decimals or thousands"):
        parse_budget("7,5 GB")
