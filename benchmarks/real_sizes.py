"""Memory, launches and bytes moved at real sizes. Run it through scripts/simulate-cuda."""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import fxpasses
from tools.simulated_cuda import library
from tools.simulated_cuda.traffic import Kernel, recording_kernels

from .measure import MIB, Memory, in_new_process, memory, progress
from .real_workloads import Job, Size, add_job_arguments, build, chosen_jobs
from .table import Table

HEADERS = [
    *("Row", "Variant", "Held", "Peak", "Estimate", "Launches"),
    *("Moved", "Outside the loss", "Of that, by Triton"),
]
READS_NOTE = "† The step reads a value from the device, so a real GPU may take another branch."


class Step(NamedTuple):
    memory: Memory
    launches: int
    reads: int
    kernels: list[Kernel]
    outside_loss: list[Kernel]
    estimate: int | None = None


def is_in_loss(kernel: Kernel, classes: int) -> bool:
    """The head, the loss and their gradients. An embedding has a row a class too."""
    is_wide = classes > 0 and any(classes in shape for shape in kernel.shapes)
    return is_wide and "embedding" not in kernel.name


def measure(job: Job, function: Callable[..., Any]) -> Step:
    job.step(function)
    launches, reads = library.launches(), library.reads()
    used = memory(lambda: job.forward(function), "cuda")
    launches, reads = library.launches() - launches, library.reads() - reads
    job.drop_gradients()
    with torch.compiler.set_stance("fail_on_recompile"), recording_kernels() as kernels:
        job.step(function)
    outside_loss = [kernel for kernel in kernels if not is_in_loss(kernel, job.classes)]
    return Step(used, launches, reads, kernels, outside_loss)


def compare(name: str, size: Size) -> dict[str, Step]:
    job, backend = build(name, size, "cuda"), fxpasses.Backend()
    checkpointed = measure(job, job.checkpointed)
    stock = measure(job, torch.compile(job.function))
    ours = measure(job, torch.compile(job.function, backend=backend))
    return {
        "checkpointed": checkpointed,
        "stock": stock._replace(estimate=backend.report.peak_bytes_before),
        "fxpasses": ours._replace(estimate=backend.report.peak_bytes_after),
    }


def under_budgets(name: str, size: Size) -> dict[str, Step]:
    """Raises unless each holds. The estimate is the peak that was planned."""
    job = build(name, size, "cuda")

    def within(budget: int | str) -> tuple[Step, fxpasses.Report]:
        backend = fxpasses.Backend(memory_budget=budget)
        step = measure(job, torch.compile(job.function, backend=backend))
        report = backend.report
        if step.memory.peak > report.peak_bytes_after:
            raise RuntimeError(f"{name} peaks at {step.memory.peak} under {budget}:\n{report}")
        return step._replace(estimate=report.peak_bytes_after), report

    checkpointed = measure(job, job.checkpointed)
    least, report = within("min")
    middle = (report.tradeoffs[0].peak_bytes + report.tradeoffs[-1].peak_bytes) // 2
    return {"checkpointed": checkpointed, f"{mib(middle)} MiB": within(middle)[0], "min": least}


def cells(step: Step) -> list[object]:
    by_triton = [kernel for kernel in step.outside_loss if kernel.is_triton]
    moved = [sum(k.nbytes for k in group) for group in (step.kernels, step.outside_loss, by_triton)]
    return [*map(mib, (*step.memory, step.estimate)), step.launches, *map(mib, moved)]


def mib(nbytes: int | None) -> str:
    return "" if nbytes is None else f"{nbytes / MIB:.0f}"


def list_kernels(kernels: list[Kernel], count: int) -> None:
    calls, moved = Counter(kernel.name for kernel in kernels), Counter[str]()
    for kernel in kernels:
        moved[kernel.name] += kernel.nbytes
    for name, nbytes in moved.most_common(count):
        progress(f"{mib(nbytes):>10} MiB {calls[name]:>5} calls  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_job_arguments(parser)
    parser.add_argument(
        "--kernels", type=int, default=0, metavar="N", help="list the N that move the most bytes"
    )
    parser.add_argument("--budgets", action="store_true", help="run under two memory budgets")
    options = parser.parse_args()
    names, size = chosen_jobs(parser, options)
    if not library.is_simulated():
        parser.error("run this through scripts/simulate-cuda; for a real GPU, use scripts/gpu")
    device = f"Simulated {torch.cuda.get_device_name()}, torch {torch.__version__}"
    table = Table(f"{device}, bfloat16, {size}. Bytes are in MiB.", HEADERS)
    reads = 0
    for name in names:
        start = time.monotonic()
        steps = in_new_process(under_budgets if options.budgets else compare, name, size)
        for variant, step in steps.items():
            table.add([f"`{name}`", variant + " †" * bool(step.reads), *cells(step)])
            list_kernels(step.kernels, options.kernels)
            reads += step.reads
        progress(f"{name} took {time.monotonic() - start:.0f} s")
    if reads:
        table.write("\n" + READS_NOTE)


if __name__ == "__main__":
    main()
