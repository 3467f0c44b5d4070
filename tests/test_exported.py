import subprocess
import sys

import pytest
import torch
from torch import nn

import fxpasses
from fxpasses import FxPassesError

from .helpers import assert_same_step, aten, count, export, leaves


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.BatchNorm1d(3), nn.Linear(4, 5)
        self.offset = torch.ones(4)

    def forward(self, input, *, scale):
        return {
            "y": self.linear(self.norm(input)).relu_(),
            "z": input.view(-1, 4) * scale + self.offset,
        }


def program_of(model, decomposed):
    sizes = {"input": {0: torch.export.Dim("batch")}, "scale": None}
    program = export(model, (torch.randn(2, 3, 4),), kwargs={"scale": 2}, dynamic_shapes=sizes)
    return program.run_decompositions() if decomposed else program


@pytest.mark.parametrize("decomposed", [False, True])
def test_the_result_is_new_and_keeps_its_metadata(decomposed):
    model = Model().eval()
    program = program_of(model, decomposed)
    before = str(program), [dict(node.meta) for node in program.graph.nodes]
    rewritten = fxpasses.apply(program)
    assert (str(program), [node.meta for node in program.graph.nodes]) == before
    assert count(rewritten, aten._unsafe_view.default) == 1
    assert rewritten.range_constraints == program.range_constraints
    for node in rewritten.graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload) and "assert" not in node.name:
            assert "val" in node.meta
            assert node.meta.get("stack_trace") or "sym_" in node.name
    module = rewritten.module()
    assert_same_step(lambda x: module(x, scale=2), lambda x: model(x, scale=2), leaves((6, 3, 4)))


@pytest.mark.parametrize("decomposed", [False, True])
def test_the_result_loads_without_fxpasses(decomposed, tmp_path):
    model = Model().eval()
    torch.export.save(fxpasses.apply(program_of(model, decomposed)), tmp_path / "model.pt2")
    x = torch.randn(3, 6, 4).transpose(0, 1)
    torch.save((x, model(x.contiguous(), scale=2)), tmp_path / "sample.pt")
    script = """
import sys, torch
sys.modules["fxpasses"] = None
x, expected = torch.load("sample.pt")
torch.testing.assert_close(torch.export.load("model.pt2").module()(x, scale=2), expected)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_apply_comes_last_because_decomposing_undoes_it():
    rewritten = fxpasses.apply(program_of(Model(), decomposed=False))
    kept = {aten._unsafe_view.default, aten.reshape.default}
    assert kept <= {node.target for node in rewritten.graph.nodes}
    assert not kept & {node.target for node in rewritten.run_decompositions().graph.nodes}


def test_applying_twice_changes_nothing_more():
    once = fxpasses.apply(program_of(Model(), decomposed=False))
    twice = fxpasses.apply(once)
    assert twice is not once
    assert twice.graph_module.code == once.graph_module.code


def test_an_unlifted_module_keeps_its_calling_convention():
    model, x = Model().eval(), torch.randn(5, 3, 4)
    rewritten = fxpasses.apply(program_of(model, decomposed=False).module())
    torch.testing.assert_close(rewritten(x, scale=2), model(x, scale=2))
    assert rewritten.state_dict().keys() == model.state_dict().keys()


def test_a_pass_that_fails_leaves_the_program_whole():
    def vandal(graph_module):
        for node in graph_module.graph.find_nodes(op="call_function", target=aten.relu_.default):
            node.target = aten.sin.default
        raise ValueError("halfway")

    program = program_of(Model(), decomposed=False)
    with pytest.raises(FxPassesError, match="vandal failed"):
        fxpasses.apply(program, [vandal])
    assert count(program, aten.relu_.default) == 1


@pytest.mark.parametrize("wrong", [nn.Linear(2, 2), "model.pt2", None])
def test_wrong_type(wrong):
    with pytest.raises(FxPassesError, match=f"ExportedProgram or .*not {type(wrong).__name__}"):
        fxpasses.apply(wrong)
