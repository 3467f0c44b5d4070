import importlib.util
import logging
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._inductor.custom_graph_pass import CustomPartitionerFn

import fxpasses
from fxpasses import Backend, FxPassesError

from ..helpers import assert_same_step, aten, check_backend, frozen, leaves, remarks, step


def network():
    return nn.Sequential(frozen(nn.Conv2d(3, 4, 3)), nn.ReLU(), nn.AvgPool2d(2), nn.Linear(3, 2))


def image():
    return leaves((2, 3, 8, 8))


@pytest.mark.inductor
def test_the_name_trains_and_logs(caplog):
    model = network()
    with caplog.at_level(logging.INFO, logger="fxpasses"):
        assert_same_step(torch.compile(model, backend="fxpasses", fullgraph=True), model, image())
    assert "Saved for backward" in caplog.text


@pytest.mark.parametrize("no_gradients", [torch.no_grad, torch.inference_mode])
def test_inference(no_gradients, compiler):
    spies = [Spy("joint"), Spy("split")]
    with no_gradients():
        report = check_backend(network(), image(), compiler, [*fxpasses.default_passes(), *spies])
    assert [len(spy.seen) for spy in spies] == [1, 1]  # One graph, and no backward.
    assert report.graphs[0].label.endswith("no gradients")


def test_the_report_spans_graph_breaks_and_counts_each_tensor_once():
    def model(x, w):
        kept_by_both, kept_by_second = (x @ w).tanh(), x @ w.t()
        torch._dynamo.graph_break()
        return kept_by_both * kept_by_second

    report = check_backend(model, leaves((5, 4), (4, 4)), passes=[])
    assert fxpasses.explain(model, leaves((5, 4), (4, 4)), passes=[]) == report
    assert [graph.label.split()[0] for graph in report.graphs] == ["model", "model"]
    assert report.saved_bytes_after == 2 * 5 * 4 * 4


def test_input_mutation_and_buffers(compiler):
    def model(x, mean, variance):
        return nn.functional.batch_norm(x, mean, variance, training=True)

    (x,), ours, theirs = image(), torch.ones(2, 3), torch.ones(2, 3)
    torch.compile(model, backend=Backend(compiler=compiler))(
        x, *(ours := [*map(torch.clone, ours)])
    )
    model(x, *theirs)
    torch.testing.assert_close(torch.stack(ours), theirs)


def test_checkpointed_dropout_has_eagers_gradients():
    def model(x):
        return torch.utils.checkpoint.checkpoint(
            nn.functional.dropout, x.sin(), use_reentrant=False
        )

    check_backend(model, leaves((6, 6)))


@pytest.mark.inductor
def test_dropout_keeps_inductors_random_stream():
    model = nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.3), nn.Linear(64, 4))
    ours, stock = torch.compile(model, backend="fxpasses"), torch.compile(model)
    assert_same_step(ours, stock, leaves((32, 64)), tolerance=1e-6)


class Spy(fxpasses.Pass):
    def __init__(self, stage="joint", key=None):
        self.stage, self.key, self.seen = stage, key, []

    def cache_key(self):
        return self.key

    def rewrite(self, graph_module):
        self.seen.append(torch._inductor.config.get_config_copy())
        self.remark(None, "looked", applied=False)
        return False


def test_mode_and_options_reach_inductor():
    spy = Spy()
    check_backend(torch.sin, leaves(3), passes=[spy], mode="max-autotune-no-cudagraphs")
    check_backend(torch.cos, leaves(3), passes=[spy], options={"epilogue-fusion": False})
    assert [(c["max_autotune"], c["epilogue_fusion"]) for c in spy.seen] == [(1, 1), (0, 0)]


@pytest.mark.parametrize(("stage", "graphs"), [("traced", 1), ("joint", 1), ("split", 2)])
def test_each_stage_sees_its_graphs(stage, graphs):
    report = check_backend(torch.sin, leaves(3), passes=[Spy(stage)])
    assert len(remarks(report, "Spy", applied=False)) == graphs


def test_a_bare_callable_runs_on_the_traced_graph():
    def sin_to_cos(graph_module):
        for node in graph_module.graph.find_nodes(op="call_function", target=torch.sin):
            node.target = torch.cos

    check_backend(lambda x: torch.sin(x), leaves(3), passes=[sin_to_cos], reference=torch.cos)


def test_the_users_partitioner_gets_the_rewritten_graph():
    class Partitioner(CustomPartitionerFn):
        def __call__(self, joint, inputs, **options):
            seen.append({node.target for node in joint.graph.nodes})
            return torch._functorch.partitioners.min_cut_rematerialization_partition(
                joint, inputs, **options
            )

        def uuid(self):
            return None

    seen = []
    check_backend(nn.AvgPool2d(2), image(), options={"custom_partitioner_fn": Partitioner()})
    assert aten.new_empty_strided.default in seen[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "fastest"}, "unknown mode 'fastest'; use one of default,"),
        ({"options": {"max_autotun": True}}, "unknown option 'max_autotun'.*mean max_autotune"),
        ({"options": {"max_autotune": "yes"}}, "bad option.*should be bool"),
        ({"options": {"custom_partitioner_fn": print}}, "custom_partitioner_fn"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(FxPassesError, match=message) as caught:
        torch.compile(torch.sin, backend="fxpasses", **options)(torch.ones(2))
    assert type(pickle.loads(pickle.dumps(caught.value))) is FxPassesError


def test_unknown_compiler():
    with pytest.raises(FxPassesError, match="unknown compiler 'tvm'; use inductor or eager"):
        Backend(compiler="tvm")


def cached_report(function, passes=None):
    torch.compiler.reset()
    torch.manual_seed(0)
    backend = Backend(passes)
    step(torch.compile(function, backend=backend), image())
    return backend.report


def pooling_from(path, blank_lines):
    path.write_text(
        "\n" * blank_lines
        + "import torch\ndef f(x):\n    return torch.nn.functional.avg_pool2d(x.cumsum(0), 2)\n"
    )
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.f


@pytest.mark.inductor
@pytest.mark.slow
def test_a_warm_cache_gives_the_same_report_with_current_lines(empty_cache, tmp_path):
    function = pooling_from(tmp_path / "first.py", 0)
    cold = cached_report(function)
    assert cached_report(function) == cold
    assert empty_cache["autograd_cache_hit"] == 1
    moved = cached_report(pooling_from(tmp_path / "second.py", 4))
    assert empty_cache["autograd_cache_hit"] == 2
    assert [r.source for r in (*cold.remarks, *moved.remarks)] == ["first.py:3", "second.py:7"]

    stored = list(Path(torch._inductor.runtime.cache_dir_utils.cache_dir()).glob("fxpasses/*"))
    assert len(stored) == 2
    for path in stored:
        path.write_text("{")
    assert cached_report(function) == cold


REPORTING_SCRIPT = """
import sys, torch, fxpasses
from torch._dynamo.utils import counters
if sys.argv[1] == "warm":
    fxpasses.backend.stages.Stages.partition = None  # It must not even trace again.
backend = fxpasses.Backend()
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.AvgPool2d(2))
torch.compile(model, backend=backend)(torch.ones(2, 8, 8)).sum().backward()
backend.report.save(sys.argv[1] + ".json")
print(counters["aot_autograd"]["autograd_cache_hit"])
"""


@pytest.mark.inductor
@pytest.mark.slow
def test_a_new_process_gets_the_same_report_from_a_warm_cache(child_environment, tmp_path):
    command = [sys.executable, "-c", REPORTING_SCRIPT]
    hits = [
        subprocess.check_output([*command, name], cwd=tmp_path, env=child_environment)
        for name in ("cold", "warm")
    ]
    assert list(map(int, hits)) == [0, 1]
    cold, warm = (fxpasses.Report.load(tmp_path / name) for name in ("cold.json", "warm.json"))
    assert cold == warm
    assert cold.saved_bytes_before > cold.saved_bytes_after


@pytest.mark.inductor
def test_the_cache_is_never_stale(empty_cache):
    def runs(key):
        spy = Spy(key=key)
        torch.compiler.reset()
        step(torch.compile(torch.sin, backend=Backend([spy])), image())
        return len(spy.seen)

    step(torch.compile(torch.sin), image())
    assert [runs(key) for key in ("a", "a", "b", None, None)] == [1, 0, 1, 1, 1]
    assert empty_cache["autograd_cache_hit"] == 1
