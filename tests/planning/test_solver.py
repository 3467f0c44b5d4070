"""The dynamic program, beside trying every schedule. No graph is needed."""

import itertools
import random

import pytest

from fxpasses.plan import Choice, Cost, SegmentCosts
from fxpasses.planning.solver import fastest, lowest, tradeoffs


def random_segments(seed):
    draw = random.Random(seed).randint

    def segment():
        held = sorted((draw(0, 40) for _ in range(3)), reverse=True)
        times = sorted(draw(10, 30) for _ in held)
        pairs = zip(held, times, strict=True)
        options = (Cost(h, h + draw(0, 20), h + draw(0, 30), time) for h, time in pairs)
        return SegmentCosts(tuple(options), draw(0, 5), draw(0, 20))

    return tuple(segment() for _ in range(5))


def every_schedule(segments):
    for options in itertools.product(*(segment.options for segment in segments)):
        before = itertools.accumulate((option.held for option in options), initial=0)
        peak = max(
            held
            + max(
                segment.beside_forward + option.forward, segment.beside_backward + option.backward
            )
            for segment, option, held in zip(segments, options, before, strict=False)
        )
        yield sum(option.time for option in options), peak


@pytest.mark.parametrize("seed", range(10))
def test_no_schedule_is_lower_or_faster(seed):
    segments = random_segments(seed)
    every = list(every_schedule(segments))
    least = min(peak for _, peak in every)
    assert lowest(segments).peak == least
    assert fastest(segments, least - 1) is None
    peaks = []
    for limit in range(least, 250, 7):
        found = fastest(segments, limit)
        assert found.time == min(time for time, peak in every if peak <= limit)
        assert found.peak <= limit
        peaks.append(found.peak)
    assert peaks == sorted(peaks)
    for low, high in itertools.pairwise(tradeoffs(segments)):
        assert low.peak < high.peak
        assert low.time > high.time


def test_a_deep_step_keeps_only_every_few_inputs_if_it_must():
    block = SegmentCosts((Cost(0, 20, 30, 3),), input_bytes=10, input_cost=Cost(0, 0, 20, 1))
    segments = (block._replace(input_bytes=0), *[block] * 36)
    assert not any(choice.drops_input for choice in fastest(segments, 400).choices)
    least = lowest(segments)
    assert least.peak < 150
    assert 3 < sum(not choice.drops_input for choice in least.choices) < 12


@pytest.mark.parametrize("seed", range(5))
def test_a_backward_that_retains_the_graph_holds_every_segment(seed):
    def peak_of(options):
        own = (
            segment.beside_backward + o.backward
            for segment, o in zip(segments, options, strict=True)
        )
        return sum(option.held for option in options) + max(own)

    segments = tuple(segment._replace(chosen=Choice()) for segment in random_segments(seed))
    found = lowest(segments, True)
    picked = [
        segment.options[choice.option]
        for segment, choice in zip(segments, found.choices, strict=True)
    ]
    least = min(map(peak_of, itertools.product(*(segment.options for segment in segments))))
    assert least <= peak_of(picked) <= found.peak <= 1.05 * least
    assert fastest(segments, least - 1, True) is None
