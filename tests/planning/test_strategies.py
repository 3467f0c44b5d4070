"""A new strategy takes one class, and the plan that runs is plain data."""

import pickle

import pytest
import torch

import fxpasses
from fxpasses.plan import SegmentPlan
from fxpasses.planning.strategies import Strategy
from fxpasses.runtime.budget.manager import BudgetManager
from fxpasses.transforms import STRATEGIES

from ..backend.test_budget import Deep, assert_close, least_of, measured, rows, small_segments  # noqa: F401 (a fixture)


@pytest.fixture
def ran(monkeypatch):
    """The plan of each backward that runs, in the order of forward."""
    plans, run = [], BudgetManager._run_backward

    def noting(manager, state, inputs):
        gradients = run(manager, state, inputs)
        plan = state.variants.options.frontier[state.choice.option].plan
        plans.insert(0, SegmentPlan(plan.recomputed, plan.strategies, (), state.choice.drops_input))
        return gradients

    monkeypatch.setattr(BudgetManager, "_run_backward", noting)
    return plans


def plan_after_a_step(model, budget, **backward):
    backend = fxpasses.Backend(compiler="eager", memory_budget=budget)
    torch.compile(model, backend=backend)(rows()).backward(**backward)
    return backend.report.graphs[-1].plan


@pytest.mark.parametrize("retains", [False, True])
@pytest.mark.parametrize("room", [1.4, 2, 100])
def test_the_report_shows_the_plan_that_ran(room, retains, ran):
    model = Deep()
    plan = plan_after_a_step(model, int(room * least_of(model, rows())), retain_graph=retains)
    assert list(plan.segments) == ran
    assert any(segment.recomputed for segment in ran) == (room < 100)


def test_a_plan_can_be_printed_stored_and_compared():
    lean, ample = (plan_after_a_step(Deep(), budget).segments for budget in ("min", "1GB"))
    assert eval(repr(lean)) == pickle.loads(pickle.dumps(lean)) == lean != ample
    assert {*ample} == {SegmentPlan()}


class Marked(Strategy):
    """It changes no value, and claims to halve the time."""

    def offers(self, graph, last):
        yield "marked", last

    def time(self, so_far, before, after):
        return so_far // 2


def test_the_solver_takes_a_strategy_that_it_has_never_heard_of(monkeypatch, ran):
    monkeypatch.setitem(STRATEGIES, "mark", Marked())
    model, x = Deep(), rows()
    backend = fxpasses.Backend(compiler="eager", memory_budget="1GB")
    gradients = measured(torch.compile(model, backend=backend), model, x)[1]
    assert {plan.strategies[-1] for plan in ran} == {"mark"}
    assert f"{len(ran)} marked" in str(backend.report)
    assert_close(gradients, measured(model, model, x)[1])
