"""Held memory, peak memory and step time of whole models, as ratios to stock Inductor."""

import argparse
import functools
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._functorch.config
from tabulate import tabulate

from .chart import bar_chart
from .measure import MIB, Memory, memory, time_ratios
from .workloads import WORKLOADS

# Name: (arguments of torch.compile, or None for eager; AOTAutograd's config)
VARIANTS: dict[str, tuple[dict[str, Any] | None, dict[str, Any]]] = {
    "stock": ({}, {}),
    "eager": (None, {}),
    "stock, tuned": (
        {"options": {"auto_chunker.enable": True}},
        {"aggressive_recomputation": True},
    ),
    "budget 0.5": ({"options": {"max_autotune": False}}, {"activation_memory_budget": 0.5}),
    "fxpasses": ({"backend": "fxpasses"}, {}),
}
Ratios = dict[str, tuple[float, ...]]  # By variant: held, peak and time.


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def compare(name: str, device: str, rounds: int) -> tuple[Memory, Ratios]:
    """Stock's memory and each variant's ratios. Raises unless our gradients are stock's."""
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.device(device):
        function, args, leaves = WORKLOADS[name]()

    def forward(model: Callable[..., Any]) -> torch.Tensor:
        for leaf in leaves:
            leaf.grad = None
        out = model(*args)
        return out[0] if isinstance(out, tuple) else out

    steps, used, gradients = {}, {}, {}
    for variant, (options, config) in VARIANTS.items():
        progress(f"  {variant}")
        # Dynamo tells compiled variants apart by their options, so each has different ones.
        model = function if options is None else torch.compile(function, **options)
        steps[variant] = lambda model=model: forward(model).backward()
        torch.manual_seed(1)
        with torch._functorch.config.patch(config):
            steps[variant]()
        if variant in ("stock", "fxpasses"):
            gradients[variant] = torch.cat([p.grad.flatten() for p in leaves if p.grad is not None])
        for leaf in leaves:
            leaf.grad = None
        used[variant] = memory(functools.partial(forward, model), device)
    error = (gradients["fxpasses"] - gradients["stock"]).norm() / gradients["stock"].norm()
    if not error < 1e-4:
        raise RuntimeError(f"{name}: gradients differ from stock's by {error:.1e}")
    progress("  timing")
    times, stock = time_ratios(steps, "stock", rounds), used.pop("stock")
    return stock, {v: (m.held / stock.held, m.peak / stock.peak, times[v]) for v, m in used.items()}


def cells(ratios: Ratios) -> list[str]:
    return [" / ".join(f"{ratio:.2f}" for ratio in triple) for triple in ratios.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--chart", type=Path, default=Path("memory.svg"))
    options = parser.parse_args()
    names = options.models or list(WORKLOADS)
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"unknown models {sorted(unknown)}; choose from {', '.join(WORKLOADS)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("this torch has no CUDA device")
    rows, results = [], {}
    for number, name in enumerate(names, 1):
        progress(f"[{number}/{len(names)}] {name}")
        stock, results[name] = compare(name, options.device, options.rounds)
        rows.append(
            [name, f"{stock.held / MIB:.0f} / {stock.peak / MIB:.0f}", *cells(results[name])]
        )
        progress("  " + " | ".join(rows[-1]))
    variants = list(results[names[0]])
    means = {
        v: tuple(statistics.geometric_mean(results[n][v][i] for n in names) for i in range(3))
        for v in variants
    }
    print("Held / peak / time, as ratios to stock Inductor\n")
    headers = ["Model", "Stock held / peak, MiB", *variants]
    print(tabulate([*rows, ["geometric mean", "", *cells(means)]], headers, tablefmt="github"))
    peaks = {name: {v: triple[1] for v, triple in results[name].items()} for name in names}
    options.chart.write_text(bar_chart("Peak memory, as a ratio to stock Inductor", peaks))
    progress(f"The chart is in {options.chart}")


if __name__ == "__main__":
    main()
