"""The dynamic program, beside trying every schedule. No graph is needed."""

import itertools
import random

import pytest

from fxpasses.liveness.simulator import simulate
from fxpasses.plan import NO_HOST, Bus, Choice, Cost, Host, Offload, SegmentCosts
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


def with_a_bus(seed):
    draw = random.Random(seed).randint
    return tuple(
        segment._replace(
            input_bytes=(size := draw(1, 15) * bool(index)),
            input_cost=Cost(0, 0, 20, draw(5, 25)),
            forward_time=draw(0, 8),
            offloadable_input=size,
            offloadable=tuple(option.held for option in segment.options),
            bus=Bus(per_byte=seed % 2, per_copy=1),
        )
        for index, segment in enumerate(random_segments(seed))
    )


@pytest.mark.parametrize("retains", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_both_limits_hold_and_a_host_never_makes_it_slower(seed, retains):
    segments = with_a_bus(seed)
    for host in (Host(10), Host(40), Host(1000), Host(1000, is_sparing=True)):
        least = lowest(segments, retains, host)
        assert least.peak <= lowest(segments, retains).peak
        for limit in range(least.peak, 250, 23):
            found, without = (fastest(segments, limit, retains, n) for n in (host, NO_HOST))
            assert found == simulate(segments, found.choices, retains)
            assert found.peak <= limit
            assert found.host_bytes <= host.limit
            assert without is None or found.time <= without.time
            assert not (host.is_sparing and without and found.host_bytes)


@pytest.mark.parametrize("seed", range(3))
def test_with_an_ample_host_no_schedule_is_lower(seed):
    segments = with_a_bus(seed)[:3]
    kept = [Choice(option, False, offloads) for option in range(3) for offloads in Offload]
    every = (simulate(segments, choices) for choices in itertools.product(kept, repeat=3))
    assert lowest(segments, host=Host(1000)).peak <= min(each.peak for each in every)


def test_a_copy_is_hidden_only_where_there_is_room_and_a_slow_bus_loses_to_recomputing():
    def step(per_byte):
        options = Cost(100, 110, 130, 3000), Cost(0, 110, 130, 4000)
        return (
            SegmentCosts(options, forward_time=1000, offloadable=(100, 0), bus=Bus(per_byte, 0)),
        ) * 8

    roomy, tight = (fastest(step(2), limit, host=Host(1000)) for limit in (230, 229))
    assert (roomy.hidden_share, roomy.peak) == (1, 230)
    assert tight.host_bytes and not any(choice.is_prefetched for choice in tight.choices)
    assert roomy.time < tight.time < fastest(step(2), 229).time
    assert fastest(step(50), 230, host=Host(1000)).host_bytes == 0
