import threading

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import fxpasses
from fxpasses import UnsafeRewriteError, safe_views

from ..helpers import check_backend, leaves, line_of, step
from ..view_cases import BACKEND, GUARDED, transposed_gradient

CASES = BACKEND | GUARDED


def transposed(rows=2, columns=3):
    return torch.arange(float(rows * columns)).view(columns, rows).t()


@pytest.mark.parametrize("name", [name for name in CASES if name != "inside_cond"])
def test_eager(name):
    function, reference, args = CASES[name]()
    with safe_views():
        actual = step(function, args)
    torch.testing.assert_close(actual, step(reference, args))


@pytest.mark.parametrize("name", GUARDED)
def test_with_the_backend(name, compiler):
    function, reference, args = GUARDED[name]()
    with safe_views():
        check_backend(function, args, compiler, reference=reference)


@pytest.mark.parametrize("name", GUARDED)
def test_with_symbolic_sizes(name):
    function, reference, args = GUARDED[name]()
    with safe_views():
        check_backend(function, args, reference=reference, dynamic=True)


def test_with_another_backend_the_view_runs_eagerly():
    def function(x):
        base = x * 2
        return base, base.view(-1)

    with safe_views():
        base, flat = torch.compile(function, backend="aot_eager")(transposed())
        flat[1] = -1
    assert base[0, 1] == -1


def test_a_view_that_works_is_no_copy():
    x = torch.randn(4, 6)[:, ::2]
    with safe_views() as report:
        assert x.view(-1).data_ptr() == x.view(torch.int32).data_ptr() == x.data_ptr()
        with pytest.raises(RuntimeError, match="invalid for input of size 12"):
            x.t().view(5, -1)
    assert report.remarks == []


def test_each_copy_is_one_remark():
    def flatten():
        return transposed().view(-1)

    with safe_views() as report:
        flatten(), flatten()
    (remark,) = report.remarks
    assert remark.source == line_of(flatten, "view")
    assert "shape [2, 3] and strides [1, 2]" in remark.reason


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_writes_reach_the_base_siblings_and_copies_of_copies(mode):
    with mode(), safe_views():
        x = transposed()
        flat, deep = x.view(-1), x.view(3, 2).t().view(-1)
        flat[1] = 10
        x[1, 0] = 20
        torch._foreach_mul_([deep[1:2]], -1)
        assert x.tolist() == [[0, 10, -4], [20, 3, 5]]
        del x
        torch.add(flat, 1, out=flat)
        assert (flat.tolist(), deep.tolist()) == ([1, 11, -3, 21, 4, 6], [1, -3, 4, 11, 21, 6])


def test_a_conjugate_base_stays_conjugate():
    base = torch.randn(3, 2, dtype=torch.cfloat).t().conj()
    with safe_views():
        base.view(-1).fill_(1j)
    assert (base == 1j).all()


def test_a_write_through_an_expanded_base_is_refused_before_it_happens():
    row = torch.ones(3)

    def write():
        flat = row.expand(2, 3).view(-1)
        flat.add_(1)

    lines = f"{line_of(write, 'add_')}.*{line_of(write, 'expand')}"
    with safe_views(), pytest.raises(UnsafeRewriteError, match=lines):
        write()
    assert row.tolist() == [1, 1, 1]


def test_a_gradient_that_was_copied_can_accumulate():
    (x,) = leaves(6)
    flatten = torch.ones(2, 3).requires_grad_()

    class Fold(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view(2, 3) * 1)
        backward = staticmethod(lambda ctx, grad: grad.view(-1))

    with safe_views():
        for _ in range(2):
            (Fold.apply(x).sum(0) * flatten).sum().backward()
    assert x.grad.tolist() == [4] * 6


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("keep_view", [False, True])
def test_a_write_by_another_backend_is_refused_not_lost(keep_view, requires_grad):
    write = torch.compile(lambda flat: flat.add_(1).sum(), backend="aot_eager")
    x, kept = transposed().requires_grad_(requires_grad) * 1, []

    def run():
        with safe_views():
            kept.append(x.view(-1))
            write(kept[0] if keep_view else kept.pop())

    with pytest.raises(UnsafeRewriteError, match=f"{line_of(run, 'x.view')}.*compiled code wrote"):
        run()


def test_a_write_by_our_backend_is_passed_on(compiler):
    def write(flat, base):
        flat[1] = -1
        return base * 2

    compiled = torch.compile(write, backend=fxpasses.Backend(compiler=compiler))
    compiled(torch.ones(6), transposed())
    x = transposed()
    with safe_views():
        assert compiled(x.view(-1), x)[0, 1] == -2
    assert x[0, 1] == -1


def test_compiled_code_may_write_to_the_base_once_the_copy_is_gone():
    x = transposed()
    with safe_views():
        x.view(-1).sum()
        torch.compile(lambda x: x.add_(1), backend="aot_eager")(x)
    torch.testing.assert_close(x, transposed() + 1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_view_of_an_input_stays_in_step(dynamic, compiler):
    def function(x):
        return x.sum(), x.view(x.size(0) * x.size(1))[1:], x.view(-1).add_(1)

    x = transposed()
    with safe_views():
        backend = fxpasses.Backend(compiler=compiler)
        total, tail, flat = torch.compile(
            function, backend=backend, dynamic=dynamic, fullgraph=True
        )(x)
        tail[0] = -1
    assert (total, flat.tolist()) == (15, [1, -1, 5, 2, 4, 6])
    assert x.flatten().tolist() == flat.tolist()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("base", [lambda x: x.t(), lambda x: x[0].expand(3, 2)])
def test_a_copy_can_be_the_input_of_a_compiled_graph(base, dynamic):
    compiled = torch.compile(torch.sin, backend=fxpasses.Backend(None, "eager"), dynamic=dynamic)
    args = leaves((3, 2))
    with safe_views():
        actual = step(lambda x: compiled(base(x * 2).view(-1)), args)
    torch.testing.assert_close(actual, step(lambda x: base(x * 2).flatten().sin(), args))


def test_views_that_no_one_layout_allows_are_refused():
    def function(x):
        base = x * 2
        return base.view(-1), base.t().view(-1)

    with safe_views(), pytest.raises(UnsafeRewriteError, match=line_of(function, "return")):
        torch.compile(function, backend="fxpasses")(torch.ones(2, 3))


def test_a_view_inside_a_kernel():
    @torch.library.custom_op("guard::row_sums", mutates_args=())
    def row_sums(x: torch.Tensor) -> torch.Tensor:
        return x.view(3, 2).sum(1)

    matrices = torch.randn(3, 2, 4, 4).transpose(0, 1)
    with safe_views():
        assert row_sums(transposed()).tolist() == [2, 5, 8]
        actual = torch.linalg.matrix_exp(matrices)
    torch.testing.assert_close(actual, torch.linalg.matrix_exp(matrices.contiguous()))


def test_on_autograds_own_threads():
    threads = set()

    class Reentrant(torch.autograd.Function):
        """Past a depth of 60, autograd runs a nested backward on a thread of its own."""

        @staticmethod
        def forward(ctx, x, depth):
            ctx.depth = depth
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            threads.add(threading.get_ident())
            assert transposed().view(-1)[1] == 2
            if ctx.depth:
                with torch.enable_grad():
                    Reentrant.apply(*leaves(()), ctx.depth - 1).backward()
            return grad, None

    with safe_views():
        Reentrant.apply(*leaves(()), 70).backward()
    assert threads - {threading.get_ident()}


def test_it_nests_and_restores_everything_on_error():
    def state():
        dispatch = torch._subclasses.FakeTensorMode.dispatch
        return dispatch, _get_current_dispatch_mode_stack(), torch._C._is_view_replay_enabled()

    @safe_views()
    def flatten(x):
        return x.view(-1)

    before, x = state(), transposed()
    with pytest.raises(KeyError), safe_views() as outer:
        flatten(x).zero_()
        raise KeyError
    assert (x.sum(), len(outer.remarks), state()) == (0, 1, before)
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        x.view(-1)


def test_fake_tensors_are_strict_again_afterwards():
    function, _, args = GUARDED["after_batch_norm"]()
    with safe_views():
        check_backend(function, args)
    torch.compiler.reset()
    with pytest.raises(Exception, match="Cannot view a tensor"):
        check_backend(function, args)


@pytest.mark.parametrize("order", [(True, False, True), (False, True, False)])
def test_it_forces_no_recompile(order):
    counter = CompileCounter()
    compiled = torch.compile(lambda x: x.sin().view(-1), backend=counter, fullgraph=True)
    for guarded in order:
        (safe_views()(compiled) if guarded else compiled)(torch.ones(2, 3))
    assert counter.frame_count == 1


def test_a_block_inside_compiled_code():
    function, reference, args = transposed_gradient()

    def model(x, w):
        with safe_views():
            return function(x, w).transpose(0, 1).view(-1)

    check_backend(model, args, reference=lambda x, w: reference(x, w).transpose(0, 1).flatten())
