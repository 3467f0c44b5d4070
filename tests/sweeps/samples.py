"""PyTorch's own operator and module samples, trainable and frozen, against eager.

Run `python -m tests.sweeps.samples [--compiler inductor] [--samples N] [NAME...]`.

With `--compiler inductor`, code is generated for the first sample of each operator or module that
each set of passes rewrites. The rest of the samples give Inductor graphs of the same kinds.
"""

import copy
import functools
import random
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import fxpasses
from fxpasses.config import CPU

from .common import attempt, is_close, operators, run_command_line

DEFAULT_PASSES = {type(item).__name__ for item in fxpasses.default_passes()}
ONLY_THROUGH_INDUCTOR = "differs from eager without generated code, and is right with it"


class Case(NamedTuple):
    name: str
    build: Callable[[], Any]  # Gives a call, and the inputs, weights and buffers that it reads.


def is_differentiable(value):
    return torch.is_tensor(value) and value.is_floating_point() and value.layout == torch.strided


def on_copies(function, arguments, frozen):
    """A call of `function` on copies of `arguments`, and the copies that may take a gradient.

    All but the first are weights. With `frozen`, those take none.
    """
    inputs = []

    def fresh(tensor):
        copied = tensor.detach().clone()
        if inputs:
            copied = torch.nn.Parameter(copied, tensor.requires_grad and not frozen)
        inputs.append(copied if inputs else copied.requires_grad_())
        return copied

    args, kwargs = tree_map_only(is_differentiable, fresh, arguments)
    return lambda: function(*args, **kwargs), inputs


def operator_cases(op):
    torch.manual_seed(0)
    for number, sample in enumerate(op.sample_inputs("cpu", torch.float32, requires_grad=True)):
        arguments = (sample.input, *sample.args), sample.kwargs
        trained = [t for t in tree_leaves(arguments) if is_differentiable(t) and t.requires_grad]
        for frozen in (False, True)[: len(trained)]:
            build = functools.partial(on_copies, op.op, arguments, frozen)
            yield Case(f"{number}{' frozen' * frozen}", build)


def module_cases(info):
    for training in (True, False)[: 1 + info.train_and_eval_differ]:
        torch.manual_seed(0)
        options = {"device": "cpu", "dtype": torch.float32, "training": training}
        for number, sample in enumerate(
            info.module_inputs_func(info, requires_grad=True, **options)
        ):
            if sample.forward_input is None:
                continue
            given, arguments = sample.constructor_input, sample.forward_input
            module = info.module_cls(*given.args, **given.kwargs).train(training)
            arguments = arguments.args, arguments.kwargs
            if info.is_lazy:
                module(*arguments[0], **arguments[1])

            def build(frozen, module=module, arguments=arguments):
                module = copy.deepcopy(module).requires_grad_(not frozen)
                for buffer in module.buffers():  # The samples ask gradients of these too.
                    buffer.requires_grad_(False)
                call, inputs = on_copies(module, arguments, frozen)
                return call, [*inputs, *module.parameters(), *module.buffers()]

            for frozen in (False, True)[: 1 + any(True for _ in module.parameters())]:
                name = f"{number}{' eval' * (not training)}{' frozen' * frozen}"
                yield Case(name, functools.partial(build, frozen))


def observe(case, backend=None):
    """Outputs, gradients and the state afterwards."""
    call, state = case.build()
    if backend is not None:
        torch.compiler.reset()
        call = torch.compile(call, backend=backend, options={"fallback_random": True})
    torch.manual_seed(1)
    outputs = [leaf for leaf in tree_leaves(call()) if torch.is_tensor(leaf)]
    torch.manual_seed(2)
    ends = [output for output in outputs if output.requires_grad]
    wanted = [tensor for tensor in state if tensor.requires_grad]
    gradients = []
    if ends and wanted:
        weights = [torch.randn(end.shape, dtype=end.dtype) for end in ends]
        gradients = torch.autograd.grad(ends, wanted, weights, materialize_grads=True)
    return outputs, gradients, state


def verdict(case, compiler):
    """The verdict, and the names of the passes that rewrote something."""
    expected, error = attempt(observe, case)
    if error:
        return "skipped: eager rejects it", ()
    backend = fxpasses.Backend(compiler=compiler)
    actual, error = attempt(observe, case, backend)
    rewriters = tuple(
        sorted({r.pass_name for r in backend.report.remarks if r.applied} & DEFAULT_PASSES)
    )
    if not error and is_close(actual, expected):
        return "right, rewritten" if rewriters else "right, nothing to rewrite", rewriters
    stock, stock_error = attempt(observe, case, "inductor")
    if stock_error or not is_close(stock, expected):
        return "skipped: stock Inductor fails it too", ()
    if compiler == "eager":  # Stock had Inductor's kernels, which may be what made it right.
        retried, rewriters = verdict(case, "inductor")
        return ONLY_THROUGH_INDUCTOR if retried.startswith("right") else retried, rewriters
    return f"FAILED: {error or 'silently wrong'}", rewriters


def subjects(names):
    from torch.testing._internal.common_modules import module_db

    for info in module_db:
        if not names or info.name in names:
            yield f"module {info.name}", module_cases(info)
    for op in operators(names):
        if op.supports_autograd:
            yield f"operator {op.full_name}", operator_cases(op)


def sweep(names, compiler, samples=None):
    # The samples are too small to be worth packing, and packing needs testing.
    with mock.patch.object(CPU, "smallest_packed_bytes", 1):
        for subject, all_cases in subjects(names):
            cases, seen = list(all_cases), {()}
            random.Random(subject).shuffle(cases)
            for case in cases[:samples]:
                result, rewriters = verdict(case, "eager")
                if compiler == "eager":
                    yield f"{subject} {case.name}", result
                elif rewriters not in seen:
                    seen.add(rewriters)
                    yield f"{subject} {case.name}", verdict(case, compiler)[0]


if __name__ == "__main__":
    run_command_line(sweep, __doc__, samples="at most this many of each operator or module")
