import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from fxpasses import FxPassesError, UnsafeRewriteError, mark_no_need_buffer
from fxpasses.graph.nodes import bind
from fxpasses.ops.marks import BUILTIN_MARKS
from fxpasses.passes import pipeline_of

from ..helpers import aten, check_backend, leaves, remarks

LINE, IMAGE, VOLUME = (2, 4, 9), (2, 4, 9, 8), (2, 4, 6, 5, 7)


def classes(*shape):
    return torch.randint(4, shape)


def eval_batch_norm(x):
    return aten.native_batch_norm(x, torch.rand(4), *leaves(4), *torch.rand(2, 4), False, 0, 1e-5)[
        0
    ]


FORWARDS = [
    (lambda x: F.conv1d(x, torch.randn(6, 2, 3), groups=2), LINE),
    (lambda x: F.conv2d(x, torch.randn(6, 4, 3, 3), *leaves(6), stride=2), IMAGE),
    (lambda x: F.conv3d(x, torch.randn(6, 4, 2, 2, 2), dilation=2), VOLUME),
    (lambda x: F.conv_transpose2d(x, torch.randn(4, 6, 3, 3), stride=2), IMAGE),
    (lambda w: F.conv2d(torch.randn(3, 4, 10, 10), w), IMAGE),
    (lambda w: F.conv_transpose2d(torch.randn(3, 2, 4, 4), w), IMAGE),
    (eval_batch_norm, IMAGE),
    (lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), IMAGE),
    (lambda x: F.avg_pool3d(x, 2), VOLUME),
    (lambda x: F.adaptive_avg_pool2d(x, 5), IMAGE),
    (lambda x: F.adaptive_avg_pool3d(x, 3), VOLUME),
    (lambda x: F.max_pool2d(x, 3, 2), IMAGE),
    (lambda x: F.max_pool3d(x, 2), VOLUME),
    (lambda x: F.adaptive_max_pool2d(x, 5), IMAGE),
    (lambda x: F.adaptive_max_pool3d(x, 3), VOLUME),
    (lambda x: F.fractional_max_pool2d(x, 2, 4), IMAGE),
    (lambda x: F.fractional_max_pool3d(x, 2, 3), VOLUME),
    *(
        (lambda x, mode=mode: F.pad(x, (1, 2) * (x.ndim - 2), mode), shape)
        for mode in ("reflect", "replicate")
        for shape in (LINE, IMAGE, VOLUME)
    ),
    (lambda x: F.nll_loss(x, classes(5), ignore_index=1), (5, 4)),
    (lambda x: F.nll_loss(x.contiguous(), classes(2, 9, 8)), IMAGE),
]


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append((op, args, kwargs or {}))
        return op(*args, **kwargs or {})


def backward_calls():
    with Calls() as calls:
        for forward, shape in FORWARDS:
            plain = torch.randn(shape)
            for x in (
                plain,
                plain.to(memory_format=torch.channels_last) if shape == IMAGE else plain,
            ):
                out = forward(x.requires_grad_())
                out.backward(torch.randn_like(out))
    return calls.seen


@pytest.mark.parametrize("mark", BUILTIN_MARKS, ids=lambda m: f"{m.op}-{m.argument}")
def test_each_row_survives_nan(mark):
    calls = [bind(op, args, kwargs) for op, args, kwargs in backward_calls() if op is mark.op]
    calls = [call for call in calls if mark.holds(call)]
    assert calls, "add a forward that reaches this row"
    for call in calls:
        poisoned = call | {mark.argument: torch.full_like(call[mark.argument], torch.nan)}
        torch.testing.assert_close(mark._call(poisoned), mark._call(call))
        mark.verify(**call)


@torch.library.custom_op("marks::spread", mutates_args=())
def spread(grad: torch.Tensor, input: torch.Tensor, masked: bool = False) -> torch.Tensor:
    return grad.expand_as(input) * (input > 0 if masked else 1)


@torch.library.custom_op("marks::total", mutates_args=())
def total(input: torch.Tensor, masked: bool) -> torch.Tensor:
    return (input.relu() if masked else input).sum()


def keep_input(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.masked = inputs[1]


spread.register_fake(lambda grad, input, masked=False: torch.empty_like(input))
total.register_fake(lambda input, masked: input.new_empty(()))
total.register_autograd(
    lambda ctx, grad: (spread(grad, *ctx.saved_tensors, ctx.masked), None), setup_context=keep_input
)


@pytest.fixture
def mark():
    mark = mark_no_need_buffer(spread, "input", when=lambda call: not call["masked"])
    yield mark
    mark.remove()


def saved_bytes(masked, compiler="eager"):
    torch.compiler.reset()
    report = check_backend(lambda a, b: total(a @ b, masked), leaves((3, 4), (4, 5)), compiler)
    assert bool(remarks(report, "PruneSavedInputs")) == (report.saved_bytes_after == 0)
    return report.saved_bytes_after


def test_a_users_mark_prunes_while_it_stands(mark, compiler):
    assert saved_bytes(masked=False, compiler=compiler) == 0
    assert saved_bytes(masked=True, compiler=compiler) == 60
    mark.remove()
    assert saved_bytes(masked=False, compiler=compiler) == 60


def test_verify_accepts_a_right_mark_and_needs_its_condition(mark):
    assert mark.verify(torch.tensor(2.0), torch.randn(3)) is None
    with pytest.raises(FxPassesError, match="condition must hold"):
        mark.verify(torch.tensor(2.0), torch.randn(3), masked=True)


def test_verify_catches_a_comparison_that_nan_would_pass():
    mark = mark_no_need_buffer(torch.ops.marks.spread, "input")
    mark.remove()
    with pytest.raises(UnsafeRewriteError, match="reads the values of `input`"):
        mark.verify(torch.tensor(2.0), -torch.ones(3), masked=True)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((spread, "inptu"), "no read-only tensor argument 'inptu'; it has: grad, input"),
        ((spread, "masked"), "it has: grad, input"),
        ((aten.add_.Tensor, "self"), "it has: other"),
        ((torch.sin, "input"), "op must be an operator"),
        ((aten.searchsorted, "self"), "name one overload"),
        ((spread, "input", True), "when must be None or a function"),
    ],
)
def test_bad_marks(args, message):
    with pytest.raises(FxPassesError, match=message):
        mark_no_need_buffer(*args)


def key_with(when):
    mark = mark_no_need_buffer(spread, "input", when)
    key = pipeline_of(None).cache_key()
    mark.remove()
    return key


def test_the_cache_key_follows_the_condition():
    def above(limit):
        return lambda call: call["input"].ndim > limit

    assert key_with(above(1)) == key_with(above(1))
    assert (
        len({pipeline_of(None).cache_key(), key_with(None), key_with(above(1)), key_with(above(2))})
        == 4
    )
    assert key_with(above(object())) is None
