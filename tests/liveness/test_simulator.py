"""Pricing a schedule, with no graph at hand."""

from fxpasses.liveness.simulator import simulate
from fxpasses.plan import Choice, Cost, SegmentCosts

KEEP, DROP = Cost(held=10, forward=12, backward=15, time=3), Cost(0, 12, 20, 4)
BLOCK = SegmentCosts((KEEP, DROP), input_bytes=2, input_cost=Cost(0, 0, 9, 1))
STEP = (BLOCK._replace(input_bytes=0), BLOCK, BLOCK)


def test_each_segment_runs_on_top_of_what_the_earlier_ones_hold():
    schedule = simulate(STEP, [Choice()] * 3)
    assert (schedule.forward, schedule.backward, schedule.time) == ((12, 24, 36), (15, 27, 39), 9)
    assert (schedule.peak, schedule.peak_at) == (39, (False, 2))


def test_recomputing_trades_time_for_bytes():
    schedule = simulate(STEP, [Choice(1), Choice(1), Choice(0)])
    assert (schedule.backward, schedule.time) == ((20, 22, 19), 11)


def test_a_group_of_dropped_inputs_is_recomputed_together():
    schedule = simulate(STEP, [Choice(1), Choice(1, True), Choice(1, True)])
    assert (schedule.forward, schedule.backward, schedule.time) == ((12, 14, 14), (20, 22, 24), 14)


def test_a_backward_that_retains_the_graph_frees_nothing():
    assert simulate(STEP, [Choice()] * 3, retains=True).backward == (49, 49, 49)
