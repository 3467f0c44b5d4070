import pytest
import torch
from torch.fx import symbolic_trace
from torch.fx.passes.infra.pass_manager import PassManager

import fxpasses
from fxpasses import FxPassesError
from fxpasses.passes import pipeline_of

from ..helpers import aten, count, leaves


class Staged(fxpasses.Pass):
    stage = "late"


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        (["Nope"], "unknown pass 'Nope'.*UnsafeView, .*ContiguousBeforeView"),
        ([3], "unknown pass 3"),
        ([fxpasses.UnsafeView], r"write UnsafeView\(\)"),
        (fxpasses.UnsafeView(), "must be a list"),
        ("UnsafeView", "must be a list"),
        ([Staged()], "unknown stage 'late'; use traced, joint, split"),
        ([fxpasses.Pass()], "must define rewrite"),
        ([lambda graph_module: 3], "returned int"),
    ],
)
def test_bad_passes(passes, message):
    with pytest.raises(FxPassesError, match=message):
        fxpasses.apply(symbolic_trace(lambda x: x + 1), passes)


def test_a_failing_pass_is_named_with_its_node():
    class Broken(fxpasses.Pass):
        stage = "joint"

        def rewrite(self, graph_module):
            for node in graph_module.graph.find_nodes(op="call_function", target=aten.sin.default):
                raise KeyError(node.op)

    with pytest.raises(
        FxPassesError, match=r"Broken failed at node sin: KeyError.*\n.*leave it out"
    ):
        torch.compile(torch.sin, backend=fxpasses.Backend([Broken()], "eager"))(*leaves(3))


def test_passes_work_in_torchs_pass_manager():
    graph = symbolic_trace(lambda a, b: a.mm(b).view(-1))
    result = PassManager(fxpasses.default_passes())(graph)
    assert result.modified
    assert count(result.graph_module, aten._unsafe_view.default) == 1
    assert count(graph, aten._unsafe_view.default) == 0


def test_a_pass_alone_wants_a_graph_module():
    with pytest.raises(FxPassesError, match=r"takes a torch\.fx\.GraphModule, not Linear"):
        fxpasses.UnsafeView()(torch.nn.Linear(2, 2))


def test_cache_keys():
    class Derived(fxpasses.UnsafeView):
        pass

    default = fxpasses.default_passes()
    lists = [default, default[1:], default[::-1], []]
    assert len({pipeline_of(passes).cache_key() for passes in lists}) == 4
    assert pipeline_of(None).cache_key() == pipeline_of(default).cache_key()
    assert pipeline_of([Derived()]).cache_key() is None
    assert pipeline_of([print]).cache_key() is None


def test_a_subclass_of_a_built_in_pass_overrides_rewrite_and_keeps_its_own_attributes():
    class Counting(fxpasses.UnsafeView):
        def __init__(self):
            self.context, self.graphs = "mine", 0

        def rewrite(self, graph_module):
            self.graphs += 1
            return super().rewrite(graph_module)

    counting = Counting()
    result = fxpasses.apply(symbolic_trace(lambda a, b: a.mm(b).view(-1)), [counting])
    assert count(result, aten._unsafe_view.default) == 1
    assert (counting.context, counting.graphs) == ("mine", 1)


def test_a_report_takes_one_trace_of_a_graph_with_a_chunked_head():
    def loss(x, head, target):
        return torch.nn.functional.cross_entropy(torch.nn.functional.linear(x, head), target)

    args = (*leaves((4096, 8), (2048, 8)), torch.randint(2048, (4096,)))
    traces = torch._dynamo.utils.counters["aot_autograd"]
    before = traces["total"]
    report = fxpasses.explain(loss, args)
    assert traces["total"] - before == 1
    assert report.saved_bytes_before > 4096 * 2048 * 4 > 10 * report.saved_bytes_after
