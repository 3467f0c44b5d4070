"""Budgets as people type them, and the dynamic program beside trying every schedule."""

import itertools
import random

import numpy as np
import pytest

from fxpasses import FxPassesError
from fxpasses.memory.budget import parse_budget
from fxpasses.memory.schedule import Option, Pick, Stop, fastest, lowest, tradeoffs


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
    with pytest.raises(FxPassesError, match=r'"8GB", "7.5 GiB" or "512mb", or "min"'):
        parse_budget(value)


@pytest.mark.parametrize("value", [8, "8", 7.5, " 80 ", 512])
def test_a_small_number_lacks_its_unit(value):
    with pytest.raises(FxPassesError, match="a unit is probably missing"):
        parse_budget(value)


def test_a_comma_is_ambiguous():
    with pytest.raises(FxPassesError, match="decimals or thousands"):
        parse_budget("7,5 GB")


def random_stops(seed):
    draw = random.Random(seed).randint

    def stop():
        held = sorted((draw(0, 40) for _ in range(3)), reverse=True)
        times = sorted(draw(10, 30) for _ in held)
        pairs = zip(held, times, strict=True)
        options = (Option(h, h + draw(0, 20), h + draw(0, 30), time) for h, time in pairs)
        return Stop(tuple(options), draw(0, 5), draw(0, 20))

    return tuple(stop() for _ in range(5))


def every_schedule(stops):
    for options in itertools.product(*(stop.options for stop in stops)):
        before = itertools.accumulate((option.held for option in options), initial=0)
        peak = max(
            held + max(stop.beside_forward + option.forward, stop.beside_backward + option.backward)
            for stop, option, held in zip(stops, options, before, strict=False)
        )
        yield sum(option.time for option in options), peak


@pytest.mark.parametrize("seed", range(10))
def test_no_schedule_is_lower_or_faster(seed):
    stops = random_stops(seed)
    every = list(every_schedule(stops))
    least = min(peak for _, peak in every)
    assert lowest(stops).peak == least
    assert fastest(stops, least - 1) is None
    peaks = []
    for limit in range(least, 250, 7):
        found = fastest(stops, limit)
        assert found.time == min(time for time, peak in every if peak <= limit)
        assert found.peak <= limit
        peaks.append(found.peak)
    assert peaks == sorted(peaks)
    for low, high in itertools.pairwise(tradeoffs(stops)):
        assert low.peak < high.peak
        assert low.time > high.time


def test_a_deep_step_keeps_only_every_few_inputs_if_it_must():
    block = Stop((Option(0, 20, 30, 3),), input_bytes=10, remaking=Option(0, 0, 20, 1))
    stops = (block._replace(input_bytes=0), *[block] * 36)
    assert not any(pick.drops_input for pick in fastest(stops, 400).picks)
    least = lowest(stops)
    assert least.peak < 150
    assert 3 < sum(not pick.drops_input for pick in least.picks) < 12


@pytest.mark.parametrize("seed", range(5))
def test_a_backward_that_retains_the_graph_holds_every_segment(seed):
    def peak_of(options):
        own = (stop.beside_backward + o.backward for stop, o in zip(stops, options, strict=True))
        return sum(option.held for option in options) + max(own)

    stops = tuple(stop._replace(picked=Pick()) for stop in random_stops(seed))
    found = lowest(stops, True)
    picked = [stop.options[pick.level] for stop, pick in zip(stops, found.picks, strict=True)]
    least = min(map(peak_of, itertools.product(*(stop.options for stop in stops))))
    assert least <= peak_of(picked) <= found.peak <= 1.05 * least
    assert fastest(stops, least - 1, True) is None
