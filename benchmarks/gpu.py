"""Gradients, peak memory and step time on a real GPU, beside stock Inductor and checkpointing."""

import argparse
import contextlib
import functools
import itertools
import math
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import save_on_cpu

import fxpasses
from fxpasses.report.summary import offloading
from tools.simulated_cuda.library import is_simulated

from .gradients import gradients_of, relative_error
from .measure import MIB, memory, progress, time_ratios
from .real_workloads import Job, Size, add_job_arguments, build, chosen_jobs
from .table import Table

PARTS = {
    "gradients": ["Error, stock", "Error, fxpasses"],
    "memory": ["Stock peak, MiB", "Peak, checkpointed", "Peak, fxpasses"],
    "time": ["Stock step, ms", "Time, checkpointed", "Time, fxpasses"],
    "budgets": [
        *("Checkpointed peak, MiB", "Within it: peak", "Within it: time"),
        *("`min`: peak", "`min`: time", "Error, budgets"),
    ],
    "offloading": [
        *("`save_on_cpu` peak, MiB", "With a host: peak", "With a host: time"),
        *("Host and `min`: peak", "Host and `min`: time", "Error, offloading"),
    ],
}
UNDER_BUDGETS = "budgets", "offloading"
LEGEND = {
    "gradients": "Errors are the gradients' distance from eager's, over their norm.",
    "memory": "Peaks are ratios to stock Inductor.",
    "time": "Times are ratios to stock Inductor.",
    "budgets": "Under budgets, peaks and times are ratios to checkpointing.",
    "offloading": "With a host, they are ratios to checkpointing under `save_on_cpu`.",
}
# bfloat16 rounds by 2**-8. A deep model amplifies that, so stock's error sets the bar above this.
TOLERANCE = 0.02
SECONDS_A_ROUND = 0.05
# With no rows named. Between them they have dropout, LoRA, a long row and a tied head.
FIRST_ROWS = ["bert_large", "llama_8b_long", "qwen_05b"]

Functions = dict[str, Callable[..., Any]]
Figures = dict[str, tuple[Any, ...]]  # By part, in the order of its columns.


class Settings(NamedTuple):
    size: Size
    device: str
    parts: list[str]
    rounds: int


def gradient_errors(job: Job, functions: Functions) -> tuple[float, float]:
    """Stock's and ours, against eager."""
    eager = gradients_of(job, job.function)
    if not job.has_dropout:
        stock, ours = (
            relative_error(gradients_of(job, functions[name]), eager)
            for name in ("stock", "fxpasses")
        )
        return stock, ours
    # Inductor draws eager's masks only when told to. Our usual code must then agree with stock's.
    options = {"fallback_random": True}
    errors = []
    for backend in ("inductor", fxpasses.Backend()):
        function = torch.compile(job.function, backend=backend, options=options)
        job.step(function)  # Compiling may draw random numbers.
        errors.append(relative_error(gradients_of(job, function), eager))
    usual = relative_error(*(gradients_of(job, functions[name]) for name in ("fxpasses", "stock")))
    return errors[0], torch.tensor([errors[1], usual]).max().item()  # `max` would drop a NaN.


def peaks(job: Job, functions: Functions, device: str) -> tuple[float, float, float]:
    found = {}
    for name, function in functions.items():
        found[name] = memory(functools.partial(job.forward, function), device).peak
        job.drop_gradients()
    stock = found["stock"]
    return stock / MIB, found["checkpointed"] / stock, found["fxpasses"] / stock


def times(job: Job, functions: Functions, settings: Settings) -> tuple[float, float, float]:
    steps = {name: functools.partial(job.step, function) for name, function in functions.items()}
    synchronize = torch.get_device_module(settings.device).synchronize

    def stock_seconds(repeats: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            steps["stock"]()
        synchronize()
        return (time.perf_counter() - start) / repeats

    repeats = math.ceil(SECONDS_A_ROUND / stock_seconds(1))
    seconds = statistics.median(stock_seconds(repeats) for _ in range(settings.rounds))
    ratios = time_ratios(steps, "stock", settings.rounds, repeats)
    return 1000 * seconds, ratios["checkpointed"], ratios["fxpasses"]


def under_budgets(
    job: Job, functions: Functions, settings: Settings, host_budget: str | None = None
) -> tuple[float, ...]:
    """Within checkpointing's peak, and with "min". It raises unless each holds.

    The error is against stock, whose dropout masks a budget has to keep.
    """

    def peak(function: Callable[..., Any]) -> int:
        found = memory(functools.partial(job.forward, function), settings.device).peak
        job.drop_gradients()
        return found

    def within(budget: int | str) -> tuple[Callable[..., Any], int]:
        backend = fxpasses.Backend(memory_budget=budget, host_budget=host_budget)
        function = torch.compile(job.function, backend=backend)
        job.step(function)
        if (found := peak(function)) > (planned := backend.report.peak_bytes_after):
            raise RuntimeError(
                f"under {budget} the step peaks at {found}, and {planned} is planned"
            )
        if host_budget:
            progress(f"Under {budget}. {offloading(backend.report.graphs[-1].plan)}")
        return function, planned

    def peer(*args: torch.Tensor) -> Any:
        with save_on_cpu(pin_memory=True) if host_budget else contextlib.nullcontext():
            return job.checkpointed(*args)

    bound, (least, least_bytes) = peak(peer), within("min")
    ours = {"within": within(max(bound, least_bytes))[0], "min": least}
    steps = {name: functools.partial(job.step, f) for name, f in ({"peer": peer} | ours).items()}
    ratios = time_ratios(steps, "peer", settings.rounds)
    stock = gradients_of(job, functions["stock"])
    errors = [relative_error(gradients_of(job, function), stock) for function in ours.values()]
    pairs = ((peak(function) / bound, ratios[name]) for name, function in ours.items())
    return bound / MIB, *itertools.chain(*pairs), torch.tensor(errors).max().item()


def measure(name: str, settings: Settings, results: Connection) -> None:
    job = build(name, settings.size, settings.device)
    functions = {
        "checkpointed": job.checkpointed,
        "stock": torch.compile(job.function),
        "fxpasses": torch.compile(job.function, backend=fxpasses.Backend()),
    }
    for function in functions.values():
        job.step(function)
    parts = {
        "gradients": lambda: gradient_errors(job, functions),
        "memory": lambda: peaks(job, functions, settings.device),
        "time": lambda: times(job, functions, settings),
        "budgets": lambda: under_budgets(job, functions, settings),
        "offloading": lambda: under_budgets(job, functions, settings, "auto"),
    }
    for part in settings.parts:
        results.send({part: parts[part]()})


def measure_until(deadline: float, name: str, settings: Settings) -> tuple[Figures, str]:
    """The parts that were finished, and why any other was not.

    A row is a process, so that a crash spares the rest.
    """
    if time.monotonic() >= deadline:
        return {}, "out of time"
    context = multiprocessing.get_context("spawn")
    results, sender = context.Pipe(duplex=False)
    process = context.Process(target=measure, args=(name, settings, sender))
    process.start()
    process.join(max(0, deadline - time.monotonic()))
    problem = "out of time" if process.is_alive() else f"failed with status {process.exitcode}"
    process.kill()
    process.join()
    figures: Figures = {}
    while results.poll():
        figures |= results.recv()
    return figures, problem if len(figures) < len(settings.parts) else ""


def is_wrong(figures: Figures) -> bool:
    stock, ours = figures.get("gradients", (0, 0))
    errors = ours, *(figures[part][-1] for part in UNDER_BUDGETS if part in figures)
    return not all(error <= max(TOLERANCE, 2 * stock) for error in errors)


def without_values(figures: Figures) -> Figures:
    """What a simulation measures: the peaks."""
    kept = {part: values for part, values in figures.items() if part == "memory"}
    for part in figures.keys() & UNDER_BUDGETS:
        bound, within, _, least, _, _ = figures[part]
        kept[part] = bound, within, None, least, None, None
    return kept


def cells(figures: Figures, parts: list[str]) -> list[str]:
    formats = {
        "gradients": (".1e", ".1e"),
        "memory": (".0f", ".2f", ".2f"),
        "time": (".1f", ".2f", ".2f"),
        **dict.fromkeys(UNDER_BUDGETS, (".0f", ".2f", ".2f", ".2f", ".2f", ".1e")),
    }
    texts = []
    for part in parts:
        values = figures.get(part, [None] * len(PARTS[part]))
        pairs = zip(values, formats[part], strict=True)
        texts += ["" if value is None else format(value, spec) for value, spec in pairs]
    return texts


def geometric_means(rows: list[Figures]) -> Figures:
    """Of the ratios, which follow stock's own figure."""
    means = {}
    for part in set.intersection(*map(set, rows)) - {"gradients"}:
        _, *columns = zip(*(row[part] for row in rows), strict=True)
        ratios = (
            None if None in each or 0 in each else statistics.geometric_mean(each)
            for each in columns
        )
        means[part] = (None, *ratios)
    return means


def caption(settings: Settings, simulated: bool) -> str:
    device = torch.cuda.get_device_name() if settings.device == "cuda" else "CPU"
    first = f"{device}, torch {torch.__version__}, bfloat16, {settings.size}."
    if simulated:
        first = f"Simulated {first} A simulation gives no errors and no times."
    return "\n".join([first, *(LEGEND[part] for part in settings.parts)])


def parse() -> tuple[list[str], Settings, argparse.Namespace]:
    parser = argparse.ArgumentParser(prog="scripts/gpu", description=__doc__)
    add_job_arguments(parser)
    parser.add_argument("--only", action="append", choices=PARTS, help="may be given twice")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--rounds", type=int, default=7, help="of timing")
    parser.add_argument("--minutes", type=float, default=8.5, help="when to stop")
    parser.add_argument("--output", type=Path, default=Path("gpu.md"))
    options = parser.parse_args()
    options.rows = options.rows or FIRST_ROWS
    names, size = chosen_jobs(parser, options)
    if options.rounds < 1 or not 0 < options.minutes < math.inf:
        parser.error("--rounds and --minutes must be positive")
    if not options.output.parent.is_dir():
        parser.error(f"--output: there is no folder {options.output.parent}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(
            f"torch {torch.__version__} finds no CUDA device; "
            "rehearse with --device cpu --small, or through scripts/simulate-cuda"
        )
    if options.device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        parser.error(f"the {torch.cuda.get_device_name()} has no bfloat16")
    if options.device == "cpu" and "offloading" in (options.only or ()):
        parser.error("a CPU has no host to offload to")
    wanted = options.only or PARTS.keys() - ({"offloading"} if options.device == "cpu" else set())
    parts = [part for part in PARTS if part in wanted]
    return names, Settings(size, options.device, parts, options.rounds), options


def main() -> None:
    names, settings, options = parse()
    deadline = time.monotonic() + 60 * options.minutes
    simulated = settings.device == "cuda" and is_simulated()
    headers = ["Row", *(header for part in settings.parts for header in PARTS[part])]
    table = Table(caption(settings, simulated), headers, options.output)
    rows, problems = [], []
    for name in names:
        start = time.monotonic()
        figures, problem = measure_until(deadline, name, settings)
        problems += [f"`{name}`: {problem}."] if problem else []
        if not figures:
            table.add([f"`{name}`", problem])
            continue
        if simulated:
            figures = without_values(figures)
        elif is_wrong(figures):
            problems.append(f"`{name}`: the gradients are wrong.")
        rows.append(figures)
        table.add([f"`{name}`", *cells(figures, settings.parts)])
        progress(f"{name} took {time.monotonic() - start:.0f} s")
    if len(rows) > 1 and (means := geometric_means(rows)):
        table.add([f"Geometric mean of {len(rows)}", *cells(means, settings.parts)])
    if problems:
        table.write("\n" + "\n".join(f"- {problem}" for problem in problems))
    progress(f"The table is in {options.output.resolve()}")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
