"""Broken passes, broken caches, rival processes and very deep graphs."""

import gc
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._inductor.runtime.cache_dir_utils import cache_dir

import fxpasses
from fxpasses import Backend, FxPassesError
from fxpasses.graph.builder import Builder

from ..helpers import check_backend, export, frozen, leaves, line_of


def fail(*args, **kwargs):
    raise ZeroDivisionError("a bug")


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("TransposeFrozenConvolutions", lambda: frozen(nn.Conv2d(4, 4, 1))),
        ("PruneSavedInputs", lambda: nn.AvgPool2d(2)),
        ("PackSavedTensors", nn.Dropout),
    ],
)
def test_a_failing_pass_is_named_with_its_node_and_a_way_around(name, layer, monkeypatch):
    model, args = nn.Sequential(layer()), leaves((4, 4, 16, 16))
    monkeypatch.setattr(Builder, "call", fail)
    with pytest.raises(FxPassesError, match=rf"{name} failed at node \w+.*: a bug") as caught:
        check_backend(model, args, passes=[name])
    assert f"raised at {line_of(fail, 'raise')}" in str(caught.value)
    advice = str(caught.value).partition("To run without it: ")[2].splitlines()[0]
    backend = eval(advice.removeprefix("backend="), {"fxpasses": fxpasses})
    assert len(backend._pipeline.passes) == len(fxpasses.default_passes()) - 1


def test_a_failing_rule_is_named_too(monkeypatch):
    monkeypatch.setattr(fxpasses.passes.contiguous_before_view.tracing, "forbidden_view", fail)
    with pytest.raises(FxPassesError, match=r"ContiguousBeforeView failed at aten\.view.*a bug"):
        check_backend(lambda x: x.view(-1).sin(), leaves((2, 3)))


def report_of_a_new_compile():
    torch.compiler.reset()
    return check_backend(nn.AvgPool2d(2), leaves((2, 3, 8, 8)), "inductor")


@pytest.mark.inductor
def test_a_corrupt_or_unwritable_cache_costs_only_a_recompile(empty_cache):
    cold = report_of_a_new_compile()
    folders = [Path(cache_dir(), name) for name in ("aotautograd", "fxgraph", "fxpasses")]
    for damage in (lambda old: old[: len(old) // 2], lambda old: b""):
        for folder in folders:
            paths = [path for path in folder.rglob("*") if path.is_file()]
            assert paths
            for path in paths:
                path.write_bytes(damage(path.read_bytes()))
        assert report_of_a_new_compile() == cold
    # Permissions do not stop root, but a file in a folder's place does.
    for folder in folders:
        folder.rename(folder.with_suffix(".old"))
        folder.touch()
    assert report_of_a_new_compile() == cold


RIVAL = """
import sys, torch, fxpasses
x = torch.ones(2, 8, 8, requires_grad=True)
backend = fxpasses.Backend()
function = torch.compile(lambda x: torch.nn.functional.avg_pool2d(x, 2), backend=backend)
print("ready", flush=True)
sys.stdin.read()
function(x).sum().backward()
print(x.grad.sum().item(), len(backend.report.remarks))
"""


@pytest.mark.inductor
@pytest.mark.slow
def test_two_processes_compile_the_same_model_at_once(child_environment):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    rivals = [
        subprocess.Popen([sys.executable, "-c", RIVAL], env=child_environment, **pipes)
        for _ in range(2)
    ]
    assert [rival.stdout.readline() for rival in rivals] == ["ready\n"] * 2
    for rival in rivals:
        rival.stdin.close()
    assert [(rival.stdout.read(), rival.wait()) for rival in rivals] == [("32.0 1\n", 0)] * 2
    assert len(list(Path(cache_dir(), "fxpasses").iterdir())) == 1


def deep(x):
    for _ in range(200):
        x = x * 1.001
    x = x.tanh()
    for i in range(200):
        x = x.view(2, -1) if i % 2 else x.t()[:].t()
    return x.sin()


@pytest.fixture
def shallow_stack():
    """A limit that the graphs' depth exceeds, without the cost of a graph of thousands."""

    class Limited(fxpasses.Pass):
        def __init__(self, inner):
            self.inner, self.stage = inner, inner.stage

        def __call__(self, graph_module):
            limit, frame, depth = sys.getrecursionlimit(), sys._getframe(), 0
            while frame := frame.f_back:
                depth += 1
            sys.setrecursionlimit(depth + 150)
            try:
                return self.inner(graph_module)
            finally:
                sys.setrecursionlimit(limit)

    check_backend(lambda x: x.sin().cos(), leaves(3))  # Imports are deep too.
    return [Limited(item) for item in fxpasses.default_passes()]


def test_no_pass_recurses_along_the_graph(shallow_stack):
    args = leaves((2, 8))
    check_backend(deep, args, passes=shallow_stack)
    rewritten = fxpasses.apply(export(deep, args), shallow_stack)
    torch.testing.assert_close(rewritten.module()(*args), deep(*args))


def test_the_garbage_collector_is_left_as_it_was(monkeypatch):
    thresholds = gc.get_threshold()
    check_backend(torch.sin, leaves(3))
    monkeypatch.setattr(Builder, "call", fail)
    with pytest.raises(FxPassesError):
        fxpasses.explain(nn.AvgPool2d(2), leaves((2, 3, 8, 8)))
    assert gc.get_threshold() == thresholds


def test_the_same_backend_goes_on_after_a_failure(monkeypatch):
    backend, model, args = Backend(compiler="eager"), nn.AvgPool2d(2), leaves((2, 3, 8, 8))
    with monkeypatch.context() as patch, pytest.raises(FxPassesError):
        patch.setattr(Builder, "call", fail)
        torch.compile(model, backend=backend)(*args)
    torch.compile(model, backend=backend)(*args).sum().backward()
    assert args[0].grad.unique().tolist() == [0.25]
    assert len(backend.report.graphs) == 1
