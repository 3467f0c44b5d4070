"""Random chains of views and writes. The oracle is eager, on indices into a contiguous tensor."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fxpasses
from fxpasses import UnsafeRewriteError, safe_views
from fxpasses.graph.strides import forbids_view

from ..helpers import leaves, step
from ..view_cases import swap

SHAPE = (2, 3, 4)
MOVES = {
    "permute": lambda x, order: x.permute(order),
    "slice": lambda x, where: x[(slice(None),) * where[0] + (slice(where[1], None, where[2]),)],
    "expand": lambda x, length: x.expand(length, *x.shape),
    "view": lambda x, shape: x.view(shape),
}


@st.composite
def shapes_of(draw, numel):
    shape = []
    while numel > 1 and len(shape) < 2:
        shape.append(draw(st.sampled_from([d for d in range(1, numel + 1) if numel % d == 0])))
        numel //= shape[-1]
    return (*shape, numel)


@st.composite
def programs(draw):
    """Steps of (kind, index of an earlier tensor, argument)."""
    shapes, expanded, steps = [SHAPE], [False], []
    for _ in range(draw(st.integers(3, 8))):
        source = draw(st.integers(max(0, len(shapes) - 2), len(shapes) - 1))
        shape = shapes[source]
        kind = draw(
            st.sampled_from(["permute", "view", "write", "permute", "view", "slice", "expand"])
        )
        if kind == "write":
            source = draw(st.sampled_from([i for i, wide in enumerate(expanded) if not wide]))
            steps.append((kind, source, draw(st.integers(2, 3))))
            continue
        dim = draw(st.integers(0, len(shape) - 1))
        argument = draw(
            {
                "permute": st.permutations(range(len(shape))).map(lambda order: order[::-1]),
                "slice": st.tuples(
                    st.just(dim), st.integers(0, shape[dim] // 2), st.integers(1, 2)
                ),
                "expand": st.just(2),
                "view": shapes_of(math.prod(shape)),
            }[kind]
        )
        steps.append((kind, source, argument))
        shapes.append(MOVES[kind](torch.empty(shape), argument).shape)
        expanded.append(expanded[source] or kind == "expand")
    return steps


def run(steps, root):
    tensors = [root]
    for kind, source, argument in steps:
        if kind == "write":
            tensors[source].mul_(argument)
        else:
            tensors.append(MOVES[kind](tensors[source], argument))
    return torch.cat([tensor.flatten() for tensor in tensors])


def oracle(steps, root):
    memory, places = root.flatten(), [torch.arange(root.numel()).view(SHAPE)]
    for kind, source, argument in steps:
        if kind == "write":
            written = places[source].flatten()
            memory = memory.index_put((written,), memory[written] * argument)
        else:
            places.append(MOVES[kind](places[source], argument).contiguous())
    return memory[torch.cat([place.flatten() for place in places])]


@torch.library.custom_op("view_chains::identity", mutates_args=())
def identity(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


identity.register_fake(torch.empty_like)


def in_forward(interpret, steps):
    return lambda x: interpret(steps, x * 2)


def in_backward(interpret, steps):
    def backward(ctx, grad):
        values = interpret(steps, grad * 2)
        return values[-grad.numel() :].view(SHAPE) + (values * torch.arange(len(values))).mean()

    identity.register_autograd(backward)
    return lambda x: swap(identity(x))


def check(steps, place, wrap):
    torch.compiler.reset()
    args = leaves(SHAPE, dtype=torch.float64)
    expected = step(place(oracle, steps), args)
    try:
        actual = wrap(place(run, steps), args)
    except UnsafeRewriteError:
        kinds = {kind for kind, *_ in steps}
        assert {"expand", "write"} <= kinds, "only a write near an overlap may be refused"
    else:
        torch.testing.assert_close(actual, expected)


def compiled_step(function, args):
    return step(torch.compile(function, backend=fxpasses.Backend(compiler="eager")), args)


@pytest.mark.parametrize("place", [in_forward, in_backward])
@settings(max_examples=150)
@given(steps=programs())
def test_eager_in_the_guard(place, steps):
    check(steps, place, safe_views()(step))


@settings(max_examples=20)
@given(steps=programs())
def test_compiled_forward_in_the_guard(steps):
    check(steps, in_forward, safe_views()(compiled_step))


@settings(max_examples=20)
@given(steps=programs())
def test_compiled_backward_with_the_backend_alone(steps):
    check(steps, in_backward, compiled_step)


@settings(max_examples=300)
@given(steps=programs(), data=st.data())
def test_the_rule_is_eagers(steps, data):
    tensors = [torch.empty(SHAPE)]
    for kind, source, argument in steps:
        if kind != "write":
            move = torch.reshape if kind == "view" else MOVES[kind]
            tensors.append(move(tensors[source], argument))
    last = tensors[-1]
    shape = data.draw(shapes_of(last.numel()))
    assert forbids_view(last, shape) == (last.reshape(shape).data_ptr() != last.data_ptr())
