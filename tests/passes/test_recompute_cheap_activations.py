import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fxpasses

from ..helpers import assert_same_step, aten, check_backend, count, leaves, remarks

NAME = "RecomputeCheapActivations"


class Graphs(fxpasses.Pass):
    """Keeps the forward and the backward graph."""

    stage = "split"

    def __init__(self):
        self.seen = []

    def rewrite(self, graph_module):
        self.seen.append(graph_module)
        return False


def split(function, args, passes=(NAME,), **options):
    graphs = Graphs()
    torch.compiler.reset()
    return check_backend(function, args, passes=[*passes, graphs], **options), *graphs.seen


def block():
    return nn.Sequential(
        nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32)
    )


def test_norm_and_activation_outputs_are_rebuilt(compiler):
    report = check_backend(block(), leaves((64, 32)), compiler, [NAME])
    saved = sorted(tensor.example_shape for tensor in report.graphs[0].saved_after)
    assert [shape for shape in saved if shape[1] > 1] == [(64, 32), (64, 128)]
    assert report.saved_bytes_after < 0.52 * report.saved_bytes_before
    assert {"1", "3"} <= {remark.module for remark in remarks(report, NAME)}


def test_no_matmul_convolution_or_random_number_is_repeated():
    model = nn.Sequential(nn.Conv1d(2, 64, 1), nn.Tanh(), nn.Dropout(), block())
    _, _, backward = split(model, leaves((4, 2, 32)))
    assert count(backward, aten.mm.default) == 2 * 3  # Two gradients for each linear layer.
    repeated = {aten.addmm.default, aten.convolution.default, aten.native_dropout.default}
    assert not repeated & {node.target for node in backward.graph.nodes}


@pytest.mark.parametrize(("length", "repeats"), [(8, 1), (256, 0)])
def test_attention_is_repeated_only_when_nearly_free(length, repeats, device):
    def attend(x, weight):
        query, key, value = (x @ weight).chunk(3, -1)
        return F.scaled_dot_product_attention(query, key, value) @ weight

    _, forward, backward = split(
        attend, (*leaves((1, 2, length, 64)), (torch.randn(64, 192) / 8).requires_grad_())
    )

    def fused_forwards(half):
        calls = (str(part) for node in half.graph.nodes for part in (node.target, *node.args[:2]))
        return sum("aten._scaled_dot_product" in call and "backward" not in call for call in calls)

    assert fused_forwards(forward) == 1
    assert fused_forwards(backward) == (repeats if device == "cpu" else 0)


def test_nothing_to_gain_changes_nothing():
    report, *_ = split(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), leaves((4, 8)))
    assert report.remarks == report.graphs[0].snapshots == []


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.needs_both_compilers
def test_an_input_that_is_overwritten_is_not_read_again(requires_grad, compiler):
    def update(x, state):
        out = (x + state).sin() * (state * 2).cos()
        state.add_(x.detach())
        return out

    compiled = torch.compile(update, backend=fxpasses.Backend(compiler=compiler))
    args = (*leaves(64), torch.randn(64, requires_grad=requires_grad))
    assert_same_step(lambda x, s: compiled(x, s * 1), lambda x, s: update(x, s * 1), args)


def test_the_users_checkpoints_stand():
    first, second = block(), block()

    def model(x):
        return checkpoint(second, checkpoint(first, x, use_reentrant=False), use_reentrant=False)

    report, _, backward = split(model, leaves((64, 32)))
    assert report.saved_bytes_after == report.saved_bytes_before == 64 * 32 * 4
    assert count(backward, aten.addmm.default) == 4


def test_a_selective_policy_stands():
    layers = block()
    contexts = functools.partial(create_selective_checkpoint_contexts, [aten.gelu.default])

    def model(x):
        return checkpoint(layers, x, use_reentrant=False, context_fn=contexts)

    report, *_ = split(model, leaves((64, 32)))
    assert report.saved_bytes_after == report.saved_bytes_before > 0


def test_declines_under_a_memory_budget():
    with torch._functorch.config.patch(activation_memory_budget=0.3):
        report, *_ = split(block(), leaves((64, 32)))
    assert report.saved_bytes_after == report.saved_bytes_before
    assert "memory budget" in remarks(report, NAME, applied=False)[0].reason


def test_a_long_chain_is_not_rebuilt_at_the_peak():
    def model(x, first, head, *weights):
        x = x @ first
        for weight in weights:
            x = x + (x @ weight / 8).sin()
        wide = x @ head
        return wide @ head.t()

    report, *_ = split(model, leaves((64, 8), (8, 8), (8, 32), *[(8, 8)] * 8))
    saved = [tensor.node.rstrip("_0123456789") for tensor in report.graphs[0].saved_after]
    assert 1 <= saved.count("add") < 4


def wide_mlp():
    layers = [(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 64)) for _ in range(3)]
    return nn.Sequential(*(layer for three in layers for layer in three)), leaves((512, 64))


def test_at_the_peak_the_weights_gradient_goes_first(compiler):
    model, args = wide_mlp()
    report = check_backend(model, args, compiler)
    assert ["taken first" in r.reason for r in remarks(report, NAME)].count(True) == 1
    # Three saved tensors, and one more of their size instead of two.
    assert 4 < report.peak_bytes_after / (512 * 1024 * 4) < 4.9


def test_taking_it_first_adds_no_guard():
    (model, args), backend = wide_mlp(), fxpasses.Backend(compiler="eager")
    compiled = torch.compile(model, backend=backend, dynamic=True)
    for batch in (args, leaves((3, 64))):
        assert_same_step(compiled, model, batch)
    assert len(backend.report.graphs) == 1
    assert any("taken first" in remark.reason for remark in backend.report.remarks)


def test_declines_when_rebuilding_would_raise_the_peak(device):
    if device != "cpu":
        pytest.skip("the rise comes from how a CPU's loops are grouped")
    layers = nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128), nn.LayerNorm(128)
    model, x = nn.Sequential(*layers, nn.Linear(128, 128)), torch.randn(1024, 128)
    report = fxpasses.explain(lambda x: model(x).square().mean(), (x,))
    assert "would raise the peak" in remarks(report, NAME, applied=False)[0].reason
    assert report.peak_bytes_after == report.peak_bytes_before


def test_a_value_of_an_unknown_kind_is_a_remark():
    class Obscure(fxpasses.Pass):
        stage = "joint"

        def __init__(self, value):
            self.value = value

        def rewrite(self, graph_module):
            (node,) = graph_module.graph.find_nodes(op="call_function", target=aten.exp.default)
            self.value, node.meta["val"] = node.meta["val"], self.value
            return False

    swap = Obscure(object())
    report = check_backend(lambda x: x.exp() * 2, leaves(8), passes=[swap, NAME, swap])
    (remark,) = remarks(report, NAME, applied=False)
    assert (remark.node, "neither saved nor recomputed" in remark.reason) == ("exp", True)
