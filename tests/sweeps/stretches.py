"""Random stretches, each tiled along a random axis, against eager mode in float64.

Run `python -m tests.sweeps.stretches [--compiler inductor] [--first N] [--count N] [SEED...]`.
"""

import contextlib
import random
from unittest import mock

import torch
import torch.nn.functional as F

import fxpasses
from fxpasses import config
from fxpasses.passes.tile_large_tensors import TileLargeTensors
from fxpasses.planning.tiles import choice

from .common import attempt, run_command_line

WIDTH = 3


def ramp(length):
    return torch.arange(length, dtype=torch.float64).cos()


def along(x, dim):
    """A vector that is broadcast over all of `x` but `dim`."""
    return ramp(x.size(dim)).view(-1, *[1] * (2 - dim))


def picks(x, dim, count=1):
    shape = [count if i == dim else size for i, size in enumerate(x.shape)]
    return (torch.arange(shape[0] * shape[1] * shape[2]) * 5 % x.size(dim)).view(shape)


def written(x, dim):
    x = x.clone()
    x.narrow(dim, 1, 2).mul_(0.5)
    return x


def masked(x, dim):
    kept = torch.arange(x.size(0) * x.size(1)).view(x.shape[:2]) % 3 > 0
    return x[kept].sin().sum(-1)


def cut(x, dim, *bounds):
    return x[(slice(None),) * dim + (slice(*bounds),)]


# Each makes [batch, rows, columns] from two sets of points.
SOURCES = {
    "matmul": lambda a, b: a @ b.mT,
    "one weight": lambda a, b: F.linear(a, b[0], b[1, :, 0]),
    "differences": lambda a, b: (a[:, :, None] - b[:, None]).square().sum(-1),
    "distances": lambda a, b: torch.cdist(a, b, p=3),
    "outer sum": lambda a, b: a[..., :1].sin() + b[..., :1].mT,
    "pieces": lambda a, b: torch.cat([F.linear(n, b[0]).tanh() for n in a.chunk(3, 1)], 1),
}
STEPS = {
    "tanh": lambda x, dim: x.tanh(),
    "scale": lambda x, dim: x * along(x, dim),
    "softmax": lambda x, dim: (x * 2).softmax(dim),
    "log_softmax": lambda x, dim: x.log_softmax(dim),
    "centre": lambda x, dim: x - x.mean(dim, keepdim=True),
    "norm": lambda x, dim: x / (x.var(dim, keepdim=True) + 1),
    "below the maximum": lambda x, dim: x - x.amax(dim, keepdim=True),
    "cumsum": lambda x, dim: x.cumsum(dim) / 9,
    "sort": lambda x, dim: x.sort(dim, stable=True).values,
    "flip": lambda x, dim: x.flip(dim),
    "transpose": lambda x, dim: x.transpose(dim, (dim + 1) % 3),
    "merge": lambda x, dim: x.flatten(dim % 2, dim % 2 + 1).sin().view(x.shape),
    "shift": lambda x, dim: cut(x, dim, 1, None) - cut(x, dim, -1) / 2,
    "stride": lambda x, dim: cut(x, dim, 0, None, 2).repeat_interleave(2, dim),
    "cat": lambda x, dim: torch.cat([cut(x, dim, 2).cos(), cut(x, dim, 2, None)], dim),
    "pad": lambda x, dim: F.pad(x, [0, 0] * (2 - dim) + [1, 0]),
    "write": written,
    "mask": lambda x, dim: x.masked_fill(along(x, dim) > 0.5, -3),
    "mix": lambda x, dim: x @ (ramp(x.size(2))[:, None] * ramp(x.size(2))).sin() / 9,
    "scatter": lambda x, dim: x.scatter(dim, picks(x, dim), 0.5),
    "select": lambda x, dim: x.index_select(dim, torch.arange(x.size(dim)) * 3 % x.size(dim)),
    "split": lambda x, dim: torch.cat([n.softmax((dim + 1) % 3) for n in x.chunk(2, dim)], dim),
    "pool": lambda x, dim: F.max_pool2d(x[:, None], 3, 1, 1)[:, 0],
    "upsample": lambda x, dim: F.interpolate(x, scale_factor=2, mode="linear"),
}
SINKS = {
    "sum": lambda x, dim: x.sum(dim),
    "mean": lambda x, dim: x.square().mean(),
    "two means": lambda x, dim: x.mean((dim, (dim + 1) % 3)),
    "amin": lambda x, dim: x.amin(dim),
    "max": lambda x, dim: x.max(dim).values,
    "argmax": lambda x, dim: (x + along(x, dim) / 99).argmax(dim).double(),
    "any": lambda x, dim: (x > 0.123).any(dim).double(),
    "logsumexp": lambda x, dim: x.logsumexp(dim),
    "gather": lambda x, dim: x.log_softmax(dim).gather(dim, picks(x, dim)),
    "gather two": lambda x, dim: x.gather(dim, picks(x, dim, 2)),
    "topk": lambda x, dim: x.topk(2, dim).values,
    "product": lambda x, dim: x.movedim(dim, 2) @ torch.stack([ramp(x.size(dim))] * 2, 1),
    "gram": lambda x, dim: x.movedim(dim, 0).flatten(1) @ x.movedim(dim, 2).flatten(0, 1)[:, :2],
    "bins": lambda x, dim: (
        x.narrow(dim, 0, 2).detach().index_add(dim, torch.arange(x.size(dim)) % 2, x)
    ),
    "one place": lambda x, dim: x.select(dim, 1),
    "masked rows": masked,
    "itself": lambda x, dim: x,
}
ENDINGS = {
    "weighted": lambda results: sum((n.flatten() * ramp(n.numel())).sum() for n in results),
    "squared": lambda results: sum(n.sin().mean() for n in results).square(),
    "returned": lambda results: torch.cat([n.flatten() for n in results]),
}


def draw(seed):
    choose = random.Random(seed)

    def some(table, most):
        return [(choose.choice(list(table)), choose.randrange(3)) for _ in range(most)]

    return {
        "source": choose.choice(list(SOURCES)),
        "steps": some(STEPS, choose.randint(0, 3)),
        "sinks": some(SINKS, choose.randint(1, 2)),
        "ending": choose.choice(list(ENDINGS)),
        "sizes": (choose.choice([4, 5, 6]), choose.choice([13, 18]), choose.choice([11, 20])),
        "trained": choose.choice([(True, True), (True, True), (True, False), (False, False)]),
        "dynamic": choose.random() < 0.15,
        "budget": choose.choice([None, None, "min"]),
    }


def function_of(case):
    def function(a, b):
        x = SOURCES[case["source"]](a, b)
        for name, dim in case["steps"]:
            x = STEPS[name](x, dim)
        return ENDINGS[case["ending"]]([SINKS[name](x, dim) for name, dim in case["sinks"]])

    return function


def observe(case, backend=None):
    torch.compiler.reset()
    torch.manual_seed(0)
    function, seen = function_of(case), []
    if backend is not None:
        function = torch.compile(function, backend=backend, dynamic=case["dynamic"], fullgraph=True)
    for more in range(0, 7 if case["dynamic"] else 1, 6):
        batch, *counts = case["sizes"]
        args = [
            torch.randn(batch, count + more, WIDTH, dtype=torch.float64, requires_grad=flag)
            for count, flag in zip(counts, case["trained"], strict=True)
        ]
        result = function(*args)
        if result.requires_grad:
            result.backward(torch.randn_like(result))
        seen += [result.detach(), *(n if n.grad is None else n.grad for n in args)]
    return seen


def agree(first, second):
    pairs = zip(first, second, strict=True)
    return all(a.shape == b.shape and torch.allclose(a, b, 1e-6, 1e-7, True) for a, b in pairs)


@contextlib.contextmanager
def tiling_at_random(seed):
    """Every stretch that spares anything is taken, and the axis is the one with a random price."""
    choose, priced = random.Random(seed), choice.priced

    def at_random(*args):
        return priced(*args)._replace(price=choose.random())

    with (
        mock.patch.object(choice, "priced", at_random),
        mock.patch.object(TileLargeTensors, "_objection", lambda *_, **__: None),
        mock.patch.object(config.CPU, "smallest_tiled_bytes", 2**11),
        mock.patch.object(config, "LEAST_BYTES_SPARED_BY_TILES", -(2**30)),
    ):
        yield


def verdict(seed, compiler):
    case = draw(seed)
    expected, error = attempt(observe, case)
    if error:
        return "skipped: eager rejects it"
    backend = fxpasses.Backend(compiler=compiler, memory_budget=case["budget"])
    with tiling_at_random(seed):
        ours, error = attempt(observe, case, backend)
    if not error and agree(ours, expected):
        is_tiled = any(" tiles along " in remark.reason for remark in backend.report.remarks)
        return "right, in tiles" if is_tiled else "right"
    plain, plain_error = attempt(observe, case, fxpasses.Backend([], compiler))
    if plain_error or not agree(plain, expected):
        return "skipped: it differs from eager with no pass too"
    return f"FAILED: {error or 'silently wrong'}: {case}"


def sweep(names, compiler, first=None, count=None):
    start = first or 0
    for seed in list(map(int, names)) or range(start, start + (count or 500)):
        yield seed, verdict(seed, compiler)


if __name__ == "__main__":
    run_command_line(sweep, __doc__, first="the first seed", count="how many stretches (500)")
