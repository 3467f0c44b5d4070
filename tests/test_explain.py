import copy

import pytest
import torch
from torch import nn

import fxpasses
from fxpasses import FxPassesError, explain

from .helpers import export, frozen, leaves, line_of, remarks

PRUNE = ["PruneSavedInputs"]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 1)
        self.blocks = nn.ModuleList([frozen(nn.Conv2d(4, 4, 3))])

    def forward(self, x, scale=1):
        x = self.stem(x)
        return self.blocks[0](x) * scale


def image(batch=2):
    return (torch.randn(batch, 3, 8, 8),)


def test_remarks_and_saved_bytes():
    report = explain(Net(), image(), {"scale": 2}, passes=PRUNE)
    assert (report.saved_bytes_before, report.saved_bytes_after) == (2 * 4 * 8 * 8 * 4, 0)
    (saved,) = report.graphs[0].saved_before
    assert (saved.module, saved.source) == ("stem", line_of(Net, "self.stem(x)"))
    assert saved.needed_by == "convolution_backward"
    (remark,) = remarks(report, PRUNE[0])
    assert (remark.module, remark.source) == ("blocks.0", line_of(Net, "self.blocks[0](x)"))
    assert remark.node == saved.node
    assert saved.source in str(report)


def test_each_tensor_has_a_fate_and_the_operator_that_needs_it():
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64), nn.Dropout())
    (graph,) = explain(model, (torch.randn(128, 64),)).graphs
    before = {(t.module, t.dtype): t.fate for t in graph.saved_before}
    assert before["0", "float32"] == "kept"
    assert before["1", "float32"].startswith("recomputed in backward")
    assert before["3", "bool"].startswith("saved in 1 bit")
    assert {(t.module, t.fate, t.needed_by) for t in graph.saved_after} == {
        ("0", "made by addmm, which is not recomputed", "gelu_backward"),
        ("3", "bool values, packed into 1 bit(s) each", "native_dropout_backward"),
    }


def test_fates_when_a_pass_changed_dynamos_graph():
    def loss(x, first, head, target):
        return nn.functional.cross_entropy(nn.functional.linear((x @ first).tanh(), head), target)

    args = (*leaves((4096, 8), (8, 8), (2048, 8)), torch.randint(2048, (4096,)))
    (graph,) = explain(loss, args).graphs
    logits = max(graph.saved_before, key=lambda tensor: tensor.nbytes)
    assert logits.fate == "never made, after ChunkCrossEntropy"
    assert max(graph.live_after.backward) < logits.nbytes <= max(graph.live_before.forward)


def test_inductors_copies_are_held_but_are_no_activations():
    model, (x,) = Net(), image()
    report = explain(model, (x,))
    copied = x.nbytes + model.blocks[0].weight.nbytes
    if x.is_cpu:
        assert report.held_bytes_before == report.saved_bytes_before + copied
    assert report.held_bytes_after == report.saved_bytes_after == 0


def test_graphs_are_shown_on_request():
    report = explain(Net(), image(), passes=PRUNE)
    assert "new_empty" not in str(report)
    assert "new_empty" in report.format(graphs=True)


def test_a_bare_sequential_still_has_a_source():
    report = explain(nn.Sequential(nn.Conv2d(3, 4, 1), nn.AvgPool2d(2)), image(), passes=PRUNE)
    (remark,) = remarks(report, PRUNE[0])
    assert remark.module == "1"
    assert remark.source.startswith("pooling.py:")


def test_symbolic_sizes_count_at_their_example():
    (saved,) = explain(Net(), image(5), dynamic=True).graphs[0].saved_before
    assert saved.shape.startswith("[s")
    assert (saved.example_shape, saved.nbytes) == ((5, 4, 8, 8), 5 * 4 * 8 * 8 * 4)


def test_no_code_is_generated(monkeypatch):
    monkeypatch.setattr(torch._inductor.graph.GraphLowering, "__init__", None)
    with torch._inductor.config.patch({"cpp.cxx": ("/no/compiler",)}):
        assert explain(Net(), image()).saved_bytes_before > 0


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm2d(3), nn.Dropout()
        self.table = nn.Embedding(4, 8, max_norm=0.1)
        self.register_buffer("last", torch.zeros(()))
        self.calls, self.history = 0, []

    def forward(self, x):
        self.calls += 1
        self.history.append(1)
        self.last = x.mean()
        x.mul_(2)
        torch._dynamo.graph_break()
        return self.drop(self.norm(x)) + self.table(torch.arange(1))


@pytest.mark.parametrize("as_closure", [False, True])
def test_nothing_changes(as_closure):
    model, (x,) = Stateful(), image()
    pending = model(x.clone()).sum()
    model.norm.bias.grad = torch.ones(3)
    state, kept, random = copy.deepcopy(model.state_dict()), x.clone(), torch.get_rng_state()
    explain((lambda x: model.norm(x.mul_(2))) if as_closure else model, (x,))
    torch.testing.assert_close((model.state_dict(), x), (state, kept), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert (model.calls, model.history) == (1, [1])
    assert model.norm.weight.grad is None
    assert model.norm.bias.grad.tolist() == [1, 1, 1]
    pending.backward()


def test_later_compiles_are_not_affected():
    model = Net()
    reports = [explain(model, image(batch)) for batch in range(2, 12)]
    assert all(len(report.graphs) == 1 for report in reports)
    backend = fxpasses.Backend(compiler="eager")
    compiled = torch.compile(model, backend=backend)
    compiled(*image(3))
    assert explain(compiled, image(4)).graphs[0].saved_before[0].shape == "[4, 4, 8, 8]"
    compiled(*image(3))
    assert [graph.saved_before[0].shape for graph in backend.report.graphs] == ["[3, 4, 8, 8]"]


def test_a_program_reports_apply_and_with_inputs_compiling_too():
    args = leaves((2, 3, 4))
    program = export(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), args)
    assert len(remarks(explain(program), "UnsafeView")) == 2
    assert explain(program).saved_bytes_before == 0
    assert explain(program, args).saved_bytes_before == args[0].nbytes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("model.pt2",), "explain takes an nn.Module.*not str"),
        ((Net,), "not type"),
        ((torch.sin,), "needs example inputs"),
        ((torch.sin, torch.ones(2)), "args must be a tuple"),
        ((torch.sin, (), [1]), "kwargs must be a dict"),
        ((nn.LazyLinear(2), (torch.ones(2),)), "lazy parameters"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(FxPassesError, match=message):
        explain(*arguments)
