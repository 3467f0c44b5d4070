"""A view after each of PyTorch's OpInfo operators, on strided inputs, against eager.

Run `python -m tests.sweeps.views [--compiler inductor] [NAME...]`.
"""

import contextlib

import torch
from torch.utils._pytree import tree_leaves

import fxpasses
from fxpasses.graph.strides import may_overlap

from ..helpers import stock_backend
from .common import attempt, is_close, operators, run_command_line

VIEW_ERRORS = ("Cannot view a tensor", "view size is not compatible")

LAYOUTS = {
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "expanded": lambda x: x[:1].expand_as(x),
    "channels_last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
}


def largest_sample(op):
    """The sample with the most dimensions that a layout can tell apart."""
    torch.manual_seed(0)
    samples = [
        sample
        for sample in op.sample_inputs("cpu", torch.float32)
        if torch.is_tensor(sample.input) and sample.input.layout == torch.strided
    ]
    best = max(samples, key=lambda s: sum(n > 1 for n in s.input.shape), default=None)
    return best if best and sum(n > 1 for n in best.input.shape) > 1 else None


def observe(function, x, differentiable):
    """The values, the gradient, and what a write through the view does to its base."""
    x = x.clone().requires_grad_(differentiable)
    torch.manual_seed(0)
    out, flat = function(x)
    gradient = None
    if flat.requires_grad:
        weights = torch.linspace(1, 2, flat.numel())
        (gradient,) = torch.autograd.grad((flat * weights).sum().real, x, allow_unused=True)
    values = out.detach().clone(), flat.detach().clone()
    if flat.data_ptr() != x.data_ptr() and not may_overlap(out) and not flat._is_zerotensor():
        flat.detach().fill_(1)
        assert bool((out == 1).all()), "lost write"
    return values, gradient


def verdict(op, sample, layout, compiler):
    def program(x, flatten=lambda out: out.view(-1)):
        results = op.op(x, *sample.args, **sample.kwargs)
        out = next(leaf for leaf in tree_leaves(results) if torch.is_tensor(leaf))
        return out, flatten(out)

    def run(function, guard=contextlib.nullcontext):
        torch.compiler.reset()
        with guard():
            return observe(lambda x: function(layout(x)), sample.input, op.supports_autograd)

    def compiled():
        return torch.compile(program, backend=fxpasses.Backend(compiler=compiler))

    def without_view(x):
        return (program(x, torch.flatten)[0].clone(memory_format=torch.contiguous_format),)

    def oracle(function):
        return lambda x: ((out := function(x)[0]), out.view(-1))

    expected, error = attempt(run, oracle(without_view))
    if error:
        return "skipped: eager rejects the input"
    works_in_eager = attempt(run, program)[1] is None
    actual, error = attempt(run, compiled()) if works_in_eager else (None, VIEW_ERRORS[0])
    outcome = "right with the backend alone"
    if error and any(text in error for text in VIEW_ERRORS):
        actual, error = attempt(run, compiled(), fxpasses.safe_views)
        outcome = f"right with safe_views ({'works' if works_in_eager else 'fails'} in eager)"
    if not error and is_close(actual, expected):
        return outcome
    if error and "UnsafeRewriteError" in error:
        return "refused"
    stock, stock_error = attempt(
        run, oracle(torch.compile(without_view, backend=stock_backend(compiler)))
    )
    if stock_error or not is_close(stock, expected):
        return "skipped: differs from eager without the view and the passes"
    return f"FAILED: {error}" if error else "FAILED: silently wrong"


def sweep(names, compiler):
    for op in operators(names):
        sample = largest_sample(op)
        for name, layout in LAYOUTS.items() if sample else ():
            if name != "channels_last" or sample.input.ndim > 2:
                yield f"{op.full_name} {name}", verdict(op, sample, layout, compiler)


if __name__ == "__main__":
    run_command_line(sweep, __doc__)
