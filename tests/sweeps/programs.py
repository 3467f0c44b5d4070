"""Random programs that write to their tensors, during forward and before backward.

Run `python -m tests.sweeps.programs [--compiler inductor] [--first N] [--count N] [SEED...]`.

Where eager mode and stock Inductor agree, fxpasses must agree too, and must not raise. Every tenth
program runs through Inductor, and the others without generated code.
"""

import contextlib
import random
import re
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import fxpasses
from fxpasses import config
from fxpasses.config import CPU

from ..helpers import stock_backend
from . import program_parts
from .common import attempt, run_command_line
from .program_parts import CLASSES, LAYERS, LOSSES, ROWS, WIDTH

TARGETS = ("input", "extra", "labels", "buffers", "weights", "vectors", "outputs", "statistics")
NOTABLE = {
    "ChunkCrossEntropy": ", with a chunked head",
    "CutIntoSegments": ", in segments",
    "TileLargeTensors": ", in tiles",
}
STEPS = ("step between backwards", "fused step between backwards")
REFUSALS = "support double backward|donated buffers"


class Program(NamedTuple):
    layers: list[tuple[str, str, bool]]  # Each one's name, its role, and whether it is trained.
    loss: str | None
    trains_head: bool
    trains_input: bool
    autocast: torch.dtype | None
    writes: list[tuple[str, str]]  # What is written to after each forward, and by which route.
    forwards: int
    ending: str
    depth: int  # How often the layers repeat, each time with weights of their own.
    # Where the budget lies, from the least that would do at 0 to the fastest way's peak at 1.
    budget: float | None = None


def draw(seed):
    choose = random.Random(seed)
    roles = ["plain", "plain", "residual", "gate", "output"]
    layers = [
        (choose.choice(list(LAYERS)), choose.choice(roles), choose.random() < 0.7)
        for _ in range(choose.randint(1, 4))
    ]
    routes = ["in place", "data", "data", "numpy"]
    return Program(
        layers,
        loss=choose.choice(list(LOSSES)) if choose.random() < 0.5 else None,
        trains_head=choose.random() < 0.5,
        trains_input=choose.random() < 0.6,
        autocast=choose.choice([None] * 4 + [torch.bfloat16, torch.bfloat16, torch.float16]),
        writes=[(t, choose.choice(routes)) for t in choose.sample(TARGETS, choose.randint(0, 2))],
        forwards=choose.choice([1, 1, 2]),
        ending=choose.choice(
            ["backward"] * 5 + ["retain_graph"] * 2 + ["second derivative", *STEPS]
        ),
        depth=choose.choice([1, 3]),
        budget=choose.choice([None, None, None, 0, 0, choose.random()]),
    )


class Batch(NamedTuple):
    extra: torch.Tensor
    labels: torch.Tensor


class Model(nn.Module):
    def __init__(self, program):
        super().__init__()
        layers = program.layers * program.depth
        self.roles = [role for _, role, _ in layers]
        self.layers = nn.ModuleList(
            LAYERS[name]().requires_grad_(is_trained) for name, _, is_trained in layers
        )
        self.head = nn.Linear(WIDTH, CLASSES).requires_grad_(program.trains_head)
        self.loss = LOSSES.get(program.loss)
        for parameter in self.parameters():  # A norm's ones and zeros would hide a write.
            parameter.data.add_(torch.randn_like(parameter), alpha=0.2)

    def forward(self, x, batch):
        results = []
        for layer, role in zip(self.layers, self.roles, strict=True):
            y = layer(x, batch)
            results += [y] if role == "output" else []
            x = y + x if role == "residual" else y * x if role == "gate" else y
        return (self.loss(self.head(x), batch.labels, x) if self.loss else x), results


def write(tensor, route):
    is_index = not tensor.is_floating_point()
    values = tensor.detach().flip(0) if is_index else tensor.detach() * -0.7 + 0.3
    if route == "in place":
        with torch.no_grad():
            tensor.copy_(values)
    elif route == "numpy" and tensor.dtype != torch.bfloat16:
        tensor.detach().numpy()[...] = values.numpy()
    else:
        tensor.data.copy_(values)


def write_to(target, route, model, x, batch, outputs):
    if target == "statistics":  # A batch norm's update bumps no version counter.
        for norm in model.modules():
            if isinstance(norm, nn.BatchNorm1d):
                sample = x.detach().to(norm.running_mean.dtype) * 3
                torch.batch_norm(sample, None, None, *list(norm.buffers())[:2], True, 0.9, 0, False)
        return
    variances = [m.running_var for m in model.modules() if hasattr(m, "running_var")]
    tensors = {
        "input": [x],
        "extra": [batch.extra],
        "labels": [batch.labels],
        "buffers": [b for b in model.buffers() if b.ndim and all(b is not v for v in variances)],
        "weights": [p for p in model.parameters() if p.ndim > 1],
        "vectors": [p for p in model.parameters() if p.ndim == 1],
        "outputs": outputs,
    }
    for tensor in tensors[target]:
        write(tensor, route) if tensor.ndim or tensor.is_floating_point() else None


def observe(program, backend=None):
    """The outputs, the gradients, and the state afterwards."""
    torch.compiler.reset()
    torch.manual_seed(0)
    dtype = torch.float32 if program.autocast else torch.float64
    model = Model(program).to(dtype)
    start = torch.randn(ROWS, WIDTH, dtype=dtype, requires_grad=program.trains_input)
    batch = Batch(torch.randn(ROWS, WIDTH, dtype=dtype), torch.randint(CLASSES, (ROWS,)))
    run = model
    if backend is not None:
        run = torch.compile(model, backend=backend, options={"fallback_random": True})
    seen, terms = [], []
    for _ in range(program.forwards):
        x = start * 1
        with torch.autocast("cpu", program.autocast, enabled=program.autocast is not None):
            outputs = tree_leaves(run(x, batch))
        seen += [output.detach().clone() for output in outputs if output.is_floating_point()]
        terms += [(out * torch.randn(out.shape)).sum() for out in outputs if out.requires_grad]
        for target, route in program.writes:
            write_to(target, route, model, x, batch, outputs)
    leaves = [leaf for leaf in (start, *model.parameters()) if leaf.requires_grad]
    loss = sum(terms)
    if program.ending == "retain_graph":
        loss.backward(retain_graph=True)
    elif program.ending in STEPS:
        # As a GAN steps its critic, and then takes its generator's gradients through it.
        critic = [p for p in (*model.layers[-1].parameters(), model.head.weight) if p.requires_grad]
        leaves = [leaf for leaf in leaves if all(leaf is not weight for weight in critic)]
        loss.backward(inputs=critic, retain_graph=True)
        seen += [weight.grad.clone() for weight in critic if weight.grad is not None]
        torch.optim.SGD(critic, 0.1, fused="fused" in program.ending).step()
    elif program.ending == "second derivative":
        slopes = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
        loss = loss + sum(slope.square().sum() for slope in slopes)
    loss.backward(inputs=leaves)
    gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
    return [*seen, *gradients, *model.buffers(), batch.extra]


def observe_ours(program, compiler, backends):
    """A budget above the least starts from the step that "min" has planned."""
    budget = None if program.budget is None else "min"
    backends.append(fxpasses.Backend(compiler=compiler, memory_budget=budget))
    seen = observe(program, backends[-1])
    if not program.budget or not (ways := backends[-1].report.tradeoffs):
        return seen
    budget = ways[0].peak_bytes + program.budget * (ways[-1].peak_bytes - ways[0].peak_bytes)
    while True:
        try:
            backend = fxpasses.Backend(compiler=compiler, memory_budget=f"{budget + 1}B")
            return observe(program, backend)
        except fxpasses.MemoryBudgetError as refused:
            # A report's figures are for the graphs alone, and for a backward that frees them.
            if refused.least_bytes <= budget or not re.search("eager|retain_graph", str(refused)):
                raise
            budget = refused.least_bytes


def agree(first, second, program):
    if first is None or second is None:
        return False
    relative, floor = (0.04, 2e-2) if program.autocast else (1e-5, 1e-7)
    return all(
        torch.equal(a.isfinite(), b.isfinite())
        and (a - b).double().nan_to_num(0, 0, 0).norm()
        <= relative * b.double().nan_to_num(0, 0, 0).norm() + floor
        for a, b in zip(first, second, strict=True)
    )


def verdict(program, compiler):
    expected, error = attempt(observe, program)
    if error:
        return "skipped: eager rejects it"
    backends = []
    ours, error = attempt(observe_ours, program, compiler, backends)
    if agree(ours, expected, program):
        applied = {remark.pass_name for remark in backends[-1].report.remarks if remark.applied}
        notes = [text for name, text in NOTABLE.items() if name in applied]
        return "right" + "".join(notes if program.budget is None else [", under a budget"])
    if error and program.ending == "second derivative" and re.search(REFUSALS, error):
        return "a second derivative that raises"
    is_stepped = program.ending in STEPS and program.budget is not None
    if error and is_stepped and "modified by an inplace operation" in error:
        return "a step before backward that raises under a budget"
    stock, stock_error = attempt(observe, program, stock_backend(compiler))
    # With private copies of what it saves, eager gives the gradient of the forward that ran.
    # A checkpoint would still read its weights again.
    with (
        torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved),
        mock.patch.object(program_parts, "checkpoint", lambda block, x, **_: block(x)),
    ):
        undisturbed, _ = attempt(observe, program)
    is_refused = stock_error and re.search(REFUSALS, stock_error)
    if is_refused and not error and not agree(ours, undisturbed, program):
        return f"FAILED: a wrong second derivative: {program}"
    if not agree(stock, expected, program):
        return "skipped: stock Inductor differs from eager"
    if agree(ours, stock, program):
        return "right"
    if not error and not agree(expected, undisturbed, program):
        ours_is = "right" if agree(ours, undisturbed, program) else "wrong in another way"
        return f"excepted: the write makes eager's and stock's gradients wrong; ours is {ours_is}"
    return f"FAILED: {error or 'silently wrong'}: {program}"


@contextlib.contextmanager
def small_thresholds():
    """So that these small masks are packed, these small tensors tiled and these blocks cut.

    Dynamo also keeps inner derivatives and masked rows in its graph.
    """
    least = {
        "smallest_packed_bytes": 1,
        "smallest_segment_bytes": 1,
        "multiplications_per_launch": 0,
    }
    with (
        torch._dynamo.config.patch(trace_autograd_ops=True, capture_dynamic_output_shape_ops=True),
        mock.patch.multiple(CPU, **least, smallest_tiled_bytes=4 * 7 * CLASSES),
        mock.patch.object(config, "FEWEST_REPEATED_STEPS", 1),
        mock.patch.object(config.WITHOUT_BUDGET, "most_added_share", 100),
        mock.patch.object(config.WITH_BUDGET, "smallest_segment_bytes", 1),
        mock.patch.object(config, "LEAST_BYTES_SPARED_BY_TILES", -(2**16)),
    ):
        yield


def sweep(names, compiler, first=None, count=None):
    start = first or 0
    with small_thresholds():
        for seed in list(map(int, names)) or range(start, start + (count or 1000)):
            yield seed, verdict(draw(seed), "inductor" if seed % 10 == 9 else compiler)


if __name__ == "__main__":
    run_command_line(sweep, __doc__, first="the first seed", count="how many programs (1000)")
