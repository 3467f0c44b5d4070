"""Peak memory and step time of whole models, beside the other ways to train in less memory."""

import argparse
import functools
import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._functorch.config
from torch.utils.checkpoint import checkpoint

import fxpasses

from .jobs import MODELS
from .measure import MIB, in_new_process, memory, progress, time_ratios
from .table import Table

PEERS = ["stock", "eager", "checkpointed", "checkpointed stock", "activation_memory_budget"]
OURS = ["no budget", "checkpointing's peak", "min"]
MOST_NOISE = 0.05
MOST_ERROR = 0.05  # Of the report's estimate of a peak.
SHARE_SAVED = 0.2  # The value of PyTorch's `activation_memory_budget`.

Results = dict[str, tuple[int, float]]  # By variant: the peak in bytes, and the time over stock's.


class Step:
    """One way to run a model, which it builds for itself."""

    def __init__(self, name: str, device: str, *, checkpoints: bool = False, **options: Any):
        torch.manual_seed(0)
        with torch.device(device):
            function, self._args, self._leaves = MODELS[name]()
        if checkpoints:
            for block in blocks_run_by(functools.partial(function, *self._args)):
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        self._function = torch.compile(function, **options) if options else function
        torch.manual_seed(1)
        self._forward().backward()
        self.gradients = torch.cat([p.grad.flatten() for p in self._leaves if p.grad is not None])
        self._drop_gradients()
        self.peak = memory(self._forward, device).peak
        self._drop_gradients()

    def __call__(self) -> None:
        self._forward().backward()
        self._drop_gradients()

    def _forward(self) -> torch.Tensor:
        out = self._function(*self._args)
        return out[0] if isinstance(out, tuple) else out

    def _drop_gradients(self) -> None:
        for leaf in self._leaves:
            leaf.grad = None


def blocks_run_by(function: Callable[[], object]) -> set[torch.nn.Module]:
    """A transformer's layers, or a ResNet's."""
    from transformers.modeling_layers import GradientCheckpointingLayer
    from transformers.models.resnet.modeling_resnet import ResNetBottleNeckLayer

    ran: set[torch.nn.Module] = set()
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda m, _: ran.add(m)):
        function()
    return {m for m in ran if isinstance(m, GradientCheckpointingLayer | ResNetBottleNeckLayer)}


def compare(name: str, device: str, rounds: int) -> tuple[Results, list[float]]:
    """With the errors of the report's estimates, for stock and for no budget.

    It raises unless every budget holds, and our gradients are stock's.
    """

    def step(**options: Any) -> Step:
        progress(f"  {options or 'eager'}")
        return Step(name, device, **options)

    def within(budget: int | str) -> Step:
        try:
            found = step(backend="fxpasses", options={"memory_budget": budget})
        except fxpasses.MemoryBudgetError:  # It lies between the least peak and that one's margin.
            return least
        if budget != "min" and found.peak > budget:
            raise RuntimeError(f"{name} peaks at {found.peak} under a budget of {budget}")
        return found

    peers = [step(backend="inductor"), step(), step(checkpoints=True)]
    peers.append(step(checkpoints=True, backend="inductor"))
    with torch._functorch.config.patch(activation_memory_budget=SHARE_SAVED):
        # Dynamo tells compiled variants apart by their options.
        peers.append(step(options={"max_autotune": False}))
    bound, least = min(peers[2].peak, peers[3].peak), within("min")
    ours = [step(backend=(backend := fxpasses.Backend())), within(bound), least]
    report = backend.report
    misses = [
        report.peak_bytes_before / peers[0].peak - 1,
        report.peak_bytes_after / ours[0].peak - 1,
    ]
    expected = peers[0].gradients
    # Rounding alone moves a deep ResNet's gradients. With dropout, eager's tell nothing of that.
    noise = float((peers[1].gradients - expected).norm() / expected.norm())
    noise = noise if noise < MOST_NOISE else 0.0
    errors = [float((each.gradients - expected).norm() / expected.norm()) for each in ours]
    progress(f"  gradients differ from stock's by {max(errors):.1e}, and eager's by {noise:.1e}")
    if not max(errors) < 1e-4 + 2 * noise:
        raise RuntimeError(f"{name}: gradients differ from stock's by {max(errors):.1e}")
    steps = dict(zip(PEERS + OURS, peers + ours, strict=True))
    times = time_ratios(steps, "stock", rounds)
    return {variant: (each.peak, times[variant]) for variant, each in steps.items()}, misses


def ratios(results: Results) -> dict[str, tuple[float, float]]:
    return {v: (peak / results["stock"][0], time) for v, (peak, time) in results.items()}


def mean_ratios(models: list[Results]) -> dict[str, tuple[float, float]]:
    each = list(map(ratios, models))
    return {
        v: tuple(statistics.geometric_mean(model[v][i] for model in each) for i in range(2))
        for v in PEERS + OURS
    }


def cells(found: dict[str, tuple[float, float]]) -> list[str]:
    return [f"{peak:.2f} / {time:.2f}" for peak, time in found.values()][1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path("memory.json"), help="for the chart")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"unknown models {sorted(unknown)}; choose from {', '.join(MODELS)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("this torch has no CUDA device")
    headers = ["Model", "Stock, MiB", *PEERS[1:], *OURS, "Estimate, stock", "Estimate, ours"]
    table, results = Table("Peak / time, as ratios to stock Inductor", headers), {}
    errors: list[float] = []
    for name in options.models or [name for name in MODELS if name.startswith("deep_")]:
        found, misses = in_new_process(compare, name, options.device, options.rounds)
        results[name], errors = found, errors + misses
        row = [f"`{name}`", f"{found['stock'][0] / MIB:.0f}", *cells(ratios(found))]
        table.add([*row, *(f"{miss:+.1%}" for miss in misses)])
        options.output.write_text(json.dumps(results, indent=1))
    table.add(["Geometric mean", "", *cells(mean_ratios(list(results.values())))])
    if max(map(abs, errors)) > MOST_ERROR:
        sys.exit(f"An estimate is off by more than {MOST_ERROR:.0%}.")


if __name__ == "__main__":
    main()
