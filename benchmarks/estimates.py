"""The report's estimates of held and peak bytes, beside the allocator's."""

import argparse
import itertools
import sys

import torch

import fxpasses

from .jobs import MODELS
from .measure import MIB, Memory, in_new_process, memory
from .table import Table

LIMIT = 0.05


def compare(name: str) -> list[tuple[Memory, Memory, int]]:
    """For stock and for us: the estimate, the allocator, and its peak if outputs are dropped."""
    torch.manual_seed(0)
    function, args, leaves = MODELS[name]()
    backend, outputs = fxpasses.Backend(), []

    def measure(compiled, keeps_outputs: bool) -> Memory:
        def forward() -> torch.Tensor:
            out = compiled(*args)
            outputs.extend([out] if keeps_outputs else [])
            return out[0] if isinstance(out, tuple) else out

        outputs.clear()
        for leaf in leaves:
            leaf.grad = None
        return memory(forward)

    measured = []
    for compiled in (torch.compile(function), torch.compile(function, backend=backend)):
        measure(compiled, False)
        dropping = measure(compiled, False)
        measured.append((Memory(dropping.held, measure(compiled, True).peak), dropping.peak))
    report = backend.report
    before = Memory(report.held_bytes_before, report.peak_bytes_before)
    after = Memory(report.held_bytes_after, report.peak_bytes_after)
    return [(before, *measured[0]), (after, *measured[1])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}")
    names = parser.parse_args().models or list(MODELS)
    if unknown := set(names) - set(MODELS):
        parser.error(f"unknown models {sorted(unknown)}; choose from {', '.join(MODELS)}")
    columns = itertools.product(("Stock", "Ours"), ("held", "peak", "error"))
    table = Table("The estimate / the allocator, in MiB.", ["Model", *map(" ".join, columns)])
    worst = 0.0
    for name in names:
        cells = [f"`{name}`"]
        for estimated, real, dropping in in_new_process(compare, name):
            error = max((estimated.peak / peak - 1 for peak in (real.peak, dropping)), key=abs)
            peaks = " or ".join(
                dict.fromkeys(f"{peak / MIB:.0f}" for peak in (real.peak, dropping))
            )
            cells.append(f"{estimated.held / MIB:.1f} / {real.held / MIB:.1f}")
            cells += [f"{estimated.peak / MIB:.0f} / {peaks}", f"{error:+.1%}"]
            worst = max(worst, abs(error))
        table.add(cells)
    sys.exit(worst > LIMIT)


if __name__ == "__main__":
    main()
