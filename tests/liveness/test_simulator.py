"""Pricing a schedule, with no graph at hand."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fxpasses import _torch
from fxpasses.liveness.simulator import simulate
from fxpasses.ops.costs import Growth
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


def test_time_follows_symbolic_sizes_and_attention_does_so_twice():
    def growth(function):
        x = torch.empty(1, 2, 96, 16, device="cpu")
        module = make_fx(function, tracing_mode="symbolic")(x)
        length = next(iter(module.graph.nodes)).meta["val"].size(2)
        found = Growth(module)
        with _torch.sizes.assuming({length.node.expr: 960}):
            return found.scaled(1000) / 1000

    assert growth(torch.sin) == 10
    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    assert 90 < growth(lambda x: attention(x, x, x)) <= 100
