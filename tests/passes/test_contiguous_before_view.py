import pytest
import torch
from torch.fx import symbolic_trace
from torch.fx.experimental.proxy_tensor import make_fx

import fxpasses
from fxpasses import ContiguousBeforeView, UnsafeRewriteError

from .. import view_cases
from ..helpers import assert_same_step, aten, check_backend, count, export, leaves, line_of, remarks
from ..view_cases import BACKEND, Project

NAME = "ContiguousBeforeView"


ONE_OF_EACH_KIND = {"transposed_gradient", "guessed_gradient_layout", "write_after_graph_break"}
BOTH = pytest.mark.needs_both_compilers


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=BOTH) if n in ONE_OF_EACH_KIND else n for n in BACKEND]
)
def test_backend_mends(name, compiler):
    function, reference, args = BACKEND[name]()
    check_backend(function, args, compiler, reference=reference)


@pytest.mark.parametrize("name", BACKEND)
def test_backend_mends_with_symbolic_sizes(name):
    function, reference, args = BACKEND[name]()
    check_backend(function, args, reference=reference, dynamic=True)


def test_without_the_pass_tracing_fails():
    function, _, args = view_cases.transposed_gradient()
    with pytest.raises(Exception, match="Cannot view a tensor"):
        torch.compile(function, backend=fxpasses.Backend([], "eager"))(*args)


def test_remark_names_the_line_shape_and_strides():
    function, _, args = view_cases.transposed_gradient()
    report = fxpasses.explain(function, args)
    (remark,) = remarks(report, NAME)
    assert remark.source == line_of(Project, "grad.view")
    assert "shape [2, 3, 5] and strides [5, 10, 1]" in remark.reason
    (snapshot,) = [s for s in report.graphs[0].snapshots if s.pass_name == NAME]
    assert snapshot.after.count("= clone(") == snapshot.before.count("= clone(") + 1


def test_remark_finds_a_backward_that_dynamo_did_not_trace():
    function, _, args = view_cases.custom_operator()
    (remark,) = remarks(fxpasses.explain(function, args), NAME)
    assert remark.source == line_of(view_cases.add_bias_backward, "grad.view")


def test_a_view_that_works_on_a_strided_gradient_is_not_copied():
    function, reference, args = view_cases.on_swapped_gradient(
        lambda g: g.view(2, 3, 2, 2).flip(-1).reshape(2, 3, 4)
    )
    assert not remarks(check_backend(function, args, reference=reference), NAME)


def test_a_copy_adds_no_guard_on_sizes():
    function, reference, _ = view_cases.transposed_gradient()
    backend = fxpasses.Backend(compiler="eager")
    compiled = torch.compile(function, backend=backend, dynamic=True)
    for batch, steps in [(2, 3), (7, 6), (9, 2)]:
        assert_same_step(compiled, reference, leaves((batch, steps, 4), (4, 5)))
    assert len(backend.report.graphs) == 1


def test_a_wrong_shape_is_still_an_error():
    function, _, args = view_cases.on_swapped_gradient(lambda g: g.view(5, -1))
    with pytest.raises(Exception, match=r"invalid for input"):
        torch.compile(function, backend=fxpasses.Backend(compiler="eager"))(*args)


def test_a_write_through_an_expanded_gradient_is_refused():
    @torch.library.custom_op("view_cases::scale_in_place", mutates_args=())
    def identity(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    def backward(ctx, grad):
        grad.view(-1).mul_(2)
        return grad

    identity.register_fake(torch.empty_like)
    identity.register_autograd(backward)
    compiled = torch.compile(lambda x: identity(x).sum(1) * 2, backend="fxpasses")
    with pytest.raises(UnsafeRewriteError, match=f"{line_of(backward, 'view')}.*overlapping"):
        compiled(*leaves((2, 3)))


def transposed():
    return torch.randn(3, 2, 4).transpose(0, 1).requires_grad_()


TRACERS = {
    "export": export,
    "decomposed": lambda f, args: export(f, args).run_decompositions(),
    "make_fx": lambda f, args: make_fx(f)(*args),
    "symbolic_trace": lambda f, args: symbolic_trace(f),
}


def runnable(program):
    return program.module() if isinstance(program, torch.export.ExportedProgram) else program


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.view(-1, 4).sin(),
        lambda x: x.cos().view(x.size(0) * 3, 4),
        lambda x: x.view(size=(24,)) + 1,
        lambda x: x.view(x.shape[:0] + (6, 4)) + 1,  # noqa: RUF005 (a proxy cannot be unpacked)
        lambda x: x.view(x.numel()) + 1,
        lambda x: x.view_as(x.reshape(6, 4)) + 1,
    ],
)
def test_a_held_graph_takes_any_strides(tracer, function):
    program = TRACERS[tracer](function, (torch.randn(2, 3, 4),))
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        runnable(program)(transposed())
    mended = runnable(fxpasses.apply(program, [ContiguousBeforeView()]))
    assert_same_step(mended, lambda x: function(x.contiguous()), (transposed(),))


def test_a_held_graph_copies_only_when_it_must():
    mended = fxpasses.apply(export(lambda x: x.view(-1, 4).sum(0), (torch.randn(2, 3, 4),)))
    x = torch.randn(2, 3, 8)[..., :4]
    assert count(make_fx(mended.module())(x), aten.clone.default) == 0
    assert count(make_fx(mended.module())(transposed()), aten.clone.default) == 1


def test_a_view_that_is_known_to_fail_gets_a_visible_copy():
    graph = make_fx(lambda x: x.view(-1).sin(), tracing_mode="fake")(torch.randn(2, 3))
    placeholder = next(iter(graph.graph.nodes))
    placeholder.meta["val"] = placeholder.meta["val"].t()
    result = ContiguousBeforeView()(graph)
    assert result.modified
    assert (count(result.graph_module, aten.clone.default), count(graph, aten.clone.default)) == (
        1,
        0,
    )
    x = torch.randn(2, 3).t()
    torch.testing.assert_close(result.graph_module(x), x.flatten().sin())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.view(2, 3, 2, 2).sin(),
        lambda x: x.view(torch.int32) + 1,
        lambda x: (x[0] @ x[1].t()).relu().view(-1),
        lambda x: x.clone(memory_format=torch.contiguous_format).view(-1),
    ],
)
def test_a_view_that_cannot_fail_stays(function):
    program = export(function, (torch.randn(2, 3, 4),)).run_decompositions()
    assert not ContiguousBeforeView()(program.graph_module).modified


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x.view(y.dtype) + 1,
        lambda x, y: x.view(y) + 1,
        lambda x, y: x.view(dtype=y) + 1,
    ],
)
def test_an_untyped_argument_may_be_a_dtype(function):
    assert not ContiguousBeforeView()(symbolic_trace(function)).modified


def writes_to_view(x):
    x.view(-1)[2:].add_(1)
    return x + 0


def writes_to_base(x):
    base = x * 2
    flat = base.view(-1)
    base.t().mul_(3)
    return flat + 0


def writes_through_dropout(x):
    torch.nn.functional.dropout(x.view(-1), training=False).relu_()
    return x + 0


def returns_both(x):
    base = x * 2
    return base, base.view(-1)


@pytest.mark.parametrize("tracer", ["export", "make_fx", "symbolic_trace"])
@pytest.mark.parametrize(
    ("function", "why"),
    [
        (writes_to_view, "the view is written to"),
        (writes_through_dropout, "the view is written to"),
        (writes_to_base, "its base is written to"),
        (returns_both, "the view is returned"),
        (lambda x: x.view(-1)[1:], "the view is returned"),
    ],
)
def test_a_held_graph_declines_where_a_write_could_be_lost(tracer, function, why):
    program = TRACERS[tracer](function, (torch.randn(2, 3),))
    (remark,) = fxpasses.explain(program, passes=[ContiguousBeforeView()]).remarks
    assert not remark.applied
    assert why in remark.reason


def test_a_write_before_the_view_is_no_hazard():
    program = export(lambda x: (x * 2).relu_().view(-1).sum(), (torch.randn(2, 3, 4),))
    assert count(fxpasses.apply(program), aten.reshape.default) == 1


def test_nested_graphs_are_mended_too():
    def model(x):
        return torch.cond(x.sum() > 0, lambda: x.view(-1).sin(), lambda: x.view(-1).cos())

    program = export(model, (torch.randn(2, 3, 4),))
    x = transposed().detach()
    torch.testing.assert_close(fxpasses.apply(program).module()(x), model(x.contiguous()))
    assert count(program.graph_module.true_graph_0, aten.view.default) == 1
