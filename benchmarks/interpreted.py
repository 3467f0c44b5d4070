"""Gradients from our CUDA code in Triton's interpreter. Run it through scripts/simulate-cuda."""

import argparse
import os
import sys

import torch

import fxpasses
from tools.simulated_cuda import library
from tools.simulated_cuda.interpreter import computing_values

from .gradients import gradients_of, relative_error
from .measure import in_new_process
from .real_workloads import JOBS, SMALL, Size, build
from .table import Table

SIZE = Size(layers=1, divisor=SMALL)
TOLERANCE = 1e-4


def check(name: str, budget: str | None) -> tuple[str, float]:
    """The reference, and our error against it."""
    on_cpu = build(name, SIZE, "cpu", torch.float32)
    with computing_values():
        # Both jobs draw their weights from the CPU's generator, and so are equal.
        job = build(name, SIZE, "cuda", torch.float32)
        backend = fxpasses.Backend(memory_budget=budget)
        ours = gradients_of(job, torch.compile(job.function, backend=backend))
        if job.has_dropout:  # Only stock draws the same masks.
            return "stock", relative_error(ours, gradients_of(job, torch.compile(job.function)))
    return "eager on the CPU", relative_error(ours, gradients_of(on_cpu, on_cpu.function))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", metavar="ROW", choices=JOBS, help="any of %(choices)s")
    parser.add_argument("--memory-budget", help="such as min")
    options = parser.parse_args()
    if not library.is_simulated():
        parser.error("run this through scripts/simulate-cuda")
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, so each row is a process.
    table = Table(f"Interpreted, float32, {SIZE}.", ["Row", "Against", "Gradient error"])
    wrong = []
    for name in options.rows:
        reference, error = in_new_process(check, name, options.memory_budget)
        table.add([f"`{name}`", reference, f"{error:.1e}"])
        if not error < TOLERANCE:
            wrong.append(name)
    if wrong:
        sys.exit(f"The error is over {TOLERANCE:.0e} in {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
