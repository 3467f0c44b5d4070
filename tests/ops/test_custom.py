"""The facts that users register for their own operators."""

import contextlib

import pytest
import torch

import fxpasses
from fxpasses import FxPassesError, UnsafeRewriteError, register_operator
from fxpasses.passes import pipeline_of

from ..backend.test_budget import (  # noqa: F401 (a fixture)
    DEPTH,
    Block,
    Deep,
    assert_close,
    least_of,
    measured,
    rows,
    small_segments,
    within,
)
from ..helpers import Wrap, aten

CALLS = []


@torch.library.custom_op("facts::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(x.shape)
    return 2 * x


@torch.library.custom_op("facts::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


@torch.library.custom_op("facts::cleared", mutates_args=("x",))
def cleared(x: torch.Tensor) -> None:
    x.zero_()


doubled.register_fake(torch.empty_like)
doubled.register_autograd(lambda _, gradient: 2 * gradient)


@contextlib.contextmanager
def registered(**facts):
    registration = register_operator(doubled, **facts)
    torch.compiler.reset()
    try:
        yield
    finally:
        registration.remove()
        torch.compiler.reset()


def network():
    """Backward needs both the operator's operand and its result."""
    return Deep(lambda: Block(lambda: Wrap(lambda x: doubled(x).sin() * x.cos())))


def runs(budget):
    model, x = network(), rows()
    expected = measured(model, model, x)[1]
    CALLS.clear()
    assert_close(measured(within(budget, model), model, x)[1], expected)
    return len(CALLS) // DEPTH


@pytest.mark.parametrize(
    ("recompute", "expected"), [("never", (1, 1)), ("under_budget", (1, 2)), ("always", (2, 2))]
)
def test_it_runs_again_only_where_that_was_allowed(recompute, expected):
    with registered(recompute=recompute):
        assert (runs(None), runs("min")) == expected


def test_removing_the_facts_takes_the_permission_back():
    with registered(recompute="always"):
        pass
    assert runs("min") == 1


def test_a_budget_counts_its_scratch_memory():
    model, x, scratch = network(), rows(), 2**26
    without = least_of(model, x)
    with registered(scratch_bytes=lambda call: scratch * (call["x"].shape == call["result"].shape)):
        assert scratch < least_of(model, x) < without + 1.1 * scratch


def test_the_price_of_recomputing_follows_its_multiplications():
    def slowest(per_element):
        facts = {"multiplications": lambda call: per_element * call["x"].numel()}
        with registered(recompute="under_budget", **facts):
            return fxpasses.explain(network(), (rows(),), memory_budget="min").tradeoffs[0].time

    assert slowest(0) < 1.7 < 1.9 < slowest(10**6)


@pytest.mark.parametrize("count", [-1, float("nan"), "many", None])
def test_a_formula_must_give_a_count(count):
    with registered(scratch_bytes=lambda _: count), pytest.raises(FxPassesError, match="no count"):
        fxpasses.explain(network(), (rows(),))


def test_verify_catches_an_operator_that_draws():
    for op in (doubled, noisy):
        (registration := register_operator(op, recompute="always")).remove()
        expected = pytest.raises(UnsafeRewriteError) if op is noisy else contextlib.nullcontext()
        with expected:
            registration.verify(torch.ones(3))


@pytest.mark.parametrize(
    ("op", "facts", "message"),
    [
        (torch.sin, {}, "op must be an operator"),
        (aten.mm, {}, "PyTorch's own"),
        (doubled, {"recompute": True}, "use never, under_budget, always"),
        (doubled, {"recompute": ["always"]}, "use never"),
        (doubled, {"scratch_bytes": 4096}, "functions of a call's arguments"),
        (cleared, {"recompute": "always"}, "must run only once"),
    ],
)
def test_bad_facts_name_the_cause_and_change_nothing(op, facts, message):
    key = pipeline_of(None).cache_key()
    with pytest.raises(FxPassesError, match=message):
        register_operator(op, **facts)
    assert pipeline_of(None).cache_key() == key


def test_the_cache_key_follows_the_facts():
    def key(**facts):
        with registered(**facts):
            return pipeline_of(None).cache_key()

    keys = key(recompute="always"), key(scratch_bytes=lambda _: 1), key(scratch_bytes=lambda _: 2)
    assert len({None, pipeline_of(None).cache_key(), *keys}) == 5
