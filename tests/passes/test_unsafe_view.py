import pytest
import torch
from torch import nn
from torch.fx import symbolic_trace
from torch.fx.experimental.proxy_tensor import make_fx

import fxpasses
from fxpasses import UnsafeView

from ..helpers import (
    assert_same_step,
    aten,
    autograd_nodes,
    check_backend,
    count,
    export,
    leaves,
    remarks,
)

PENALTY = {"AsStridedBackward0", "CopySlices"}


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True), nn.Linear(6, 3))


@pytest.mark.parametrize(
    "trace", [lambda f, args: make_fx(f)(*args), lambda f, _: symbolic_trace(f)]
)
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: torch.mm(a, b).view(2, 3, 5).relu_(), [(6, 4), (4, 5)]),
        (lambda c, a, b: torch.addmm(c, a, b).view(2, 3, 5).relu_(), [5, (6, 4), (4, 5)]),
        (lambda a, b: a.bmm(b).reshape(6, 5).relu_(), [(2, 3, 4), (2, 4, 5)]),
        (lambda c, a, b: c.baddbmm(a, b).view(-1).relu_(), [5, (2, 3, 4), (2, 4, 5)]),
        (lambda a, b: a.mm(b).view(2, 3, 5).view(2, 15).relu_(), [(6, 4), (4, 5)]),
        (lambda a, b, c: a.mm(b).view_as(c).mul_(c), [(6, 4), (4, 5), (3, 10)]),
    ],
)
def test_rewrites_the_view_of_a_fresh_product(trace, function, shapes):
    args = leaves(*shapes)
    graph = trace(function, args)
    result = UnsafeView()(graph)
    assert result.modified
    assert autograd_nodes(graph(*args)) >= PENALTY
    assert not PENALTY & autograd_nodes(result.graph_module(*args))
    assert_same_step(result.graph_module, function, args)


@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 1, 3, 4), (0, 3, 4)])
def test_exported_linear(shape):
    model, args = mlp(), leaves(shape)
    program = export(model, args)
    rewritten = fxpasses.apply(program).module()
    if torch.__version__ < "2.15":  # By 2.16, `linear` avoids the penalty itself.
        assert autograd_nodes(program.module()(*args)) >= PENALTY
    assert not PENALTY & autograd_nodes(rewritten(*args))
    assert_same_step(rewritten, model, args)


def test_decomposed_linear():
    model, args = mlp(), leaves((2, 3, 4))
    rewritten = fxpasses.apply(export(model, args).run_decompositions(), [UnsafeView()])
    assert count(rewritten, aten._unsafe_view.default) == 2
    assert not PENALTY & autograd_nodes(rewritten.module()(*args).relu_())
    assert_same_step(rewritten.module(), model, args)


def test_symbolic_sizes_and_other_strides():
    model = mlp()
    sizes = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("steps")},)
    rewritten = fxpasses.apply(export(model, (torch.randn(2, 3, 4),), dynamic_shapes=sizes))
    x = torch.randn(5, 7, 4).transpose(0, 1).requires_grad_()
    assert_same_step(rewritten.module(), model, (x,))


@pytest.mark.parametrize("shape", [(4,), (3, 4), (2, 3, 4)])
def test_a_traced_linear_module_takes_any_rank(shape):
    model, args = mlp(), leaves(shape)
    rewritten = fxpasses.apply(symbolic_trace(model))
    assert not PENALTY & autograd_nodes(rewritten(*args))
    assert_same_step(rewritten, model, args)


def test_autocast_still_applies():
    model, (x,) = mlp(), leaves((2, 3, 4))
    rewritten = fxpasses.apply(export(model, (x,))).module()
    with torch.autocast(x.device.type, torch.bfloat16):
        torch.testing.assert_close(rewritten(x), model(x))


def returned(a, b):
    product = a @ b
    return product.view(-1), product


def saved(a, b):
    product = a @ b
    return product.sin(), product.view(-1)


def aliased(a, b):
    product = a @ b
    return product.view(-1), product.t()


@pytest.mark.parametrize("function", [returned, saved, aliased])
def test_declines_a_shared_temporary(function):
    graph = make_fx(function)(*leaves((3, 4), (4, 5)))
    assert not UnsafeView()(graph).modified
    (remark,) = fxpasses.explain(graph, passes=[UnsafeView()]).remarks
    assert not remark.applied
    assert "mm is shared with" in remark.reason


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a.view(-1),
        lambda a, b: (a @ b).exp().view(-1),
        lambda a, b: (a @ b).view(torch.int32),
        lambda a, b: nn.functional.linear(a, b.t(), b[0]),
        lambda a, b: nn.functional.linear(a[None], b.t()),
    ],
)
def test_leaves_other_views(function):
    program = export(function, (torch.randn(3, 4), torch.randn(4, 5)))
    assert not UnsafeView()(program.graph_module).modified


def test_leaves_a_linear_module_with_a_hook():
    model = nn.Sequential(nn.Linear(4, 4))
    model[0].register_forward_hook(lambda module, args, out: out[:, 0])
    assert not UnsafeView()(symbolic_trace(model)).modified


def test_declines_ahead_of_a_compiler():
    report = check_backend(mlp(), leaves((2, 3, 4)))
    assert not remarks(report, "UnsafeView")
    assert ["nothing to gain" in r.reason for r in remarks(report, "UnsafeView", False)] == [
        True
    ] * 2
