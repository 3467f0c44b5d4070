"""What compiling costs beside stock Inductor, how it grows with depth, and whether memory does."""

import argparse
import os
import resource
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor

import torch
import transformers as hf
from tabulate import tabulate

from fxpasses.backend import codegen
from fxpasses.passes.required.repeat_within_budget import RepeatWithinBudget
from fxpasses.runtime.budget import manager

from .jobs import MODELS
from .measure import in_new_process
from .workloads import WORKLOADS, language_model


def processor_seconds() -> float:
    """Of this process, and of the compilers that it has run."""
    return sum(os.times()[:4])


def seconds_to_start(function, args, backend: str, **options) -> float:
    start = processor_seconds()
    out = torch.compile(function, backend=backend, options=options or None)(*args)
    (out[0] if isinstance(out, tuple) else out).backward()
    return processor_seconds() - start


def first_step(name: str, backend: str, cache: str, core: int) -> float:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    os.sched_setaffinity(0, [core])
    torch.set_num_threads(1)
    function, args, _ = MODELS[name]()
    return seconds_to_start(function, args, backend)


def start_times(name: str, warm_rounds: int) -> list[object]:
    """Each first step is in a new process. Each backend has its own cache, empty at first.

    The two share one core at the same time, so that changes in its speed affect both alike.
    """
    core = max(os.sched_getaffinity(0))
    with (
        tempfile.TemporaryDirectory() as stock,
        tempfile.TemporaryDirectory() as ours,
        ThreadPoolExecutor(2) as pool,
    ):
        sides = [("inductor", stock, core), ("fxpasses", ours, core)]
        cold, *warm = (
            list(pool.map(lambda side: in_new_process(first_step, name, *side), sides))
            for _ in range(1 + warm_rounds)
        )
    warm_ratio = statistics.median(ours / stock for stock, ours in warm)
    return [name, cold[0], cold[1] / cold[0], statistics.median(s for s, _ in warm), warm_ratio]


def small_gpt2(layers: int):
    vocabulary = {"vocab_size": 4096, "bos_token_id": None, "eos_token_id": None}
    config = hf.GPT2Config(n_layer=layers, n_embd=64, n_head=2, use_cache=False, **vocabulary)
    return language_model(hf.GPT2LMHeadModel(config), batch=8, length=64)


def first_step_at(layers: int) -> float:
    """With the cache off."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    function, args, _ = small_gpt2(layers)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        with torch.compiler.config.patch(force_disable_caches=True):
            return seconds_to_start(function, args, "fxpasses")


def planning(name: str) -> list[object]:
    """The time that a first step under a budget spends on it, from an empty cache."""
    spent = []

    def timed(owner: object, attribute: str) -> None:
        original = getattr(owner, attribute)

        def call(*args, **kwargs):
            start = processor_seconds()
            result = original(*args, **kwargs)
            spent.append(processor_seconds() - start)
            return result

        setattr(owner, attribute, call)

    timed(RepeatWithinBudget, "rewrite")
    timed(codegen, "trace_allocations")
    for attribute in ("StepModel", "within"):
        timed(manager, attribute)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    function, args, _ = MODELS[name]()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        total = seconds_to_start(function, args, "fxpasses", memory_budget="min")
    return [name, total, sum(spent), sum(spent) / total]


def growth(steps: int) -> float:
    """MiB that the process's peak gains after the first tenth of the steps."""
    function, args, leaves = small_gpt2(1)
    function, optimizer = torch.compile(function, backend="fxpasses"), torch.optim.SGD(leaves, 0.1)
    peaks = []
    for _ in range(steps):
        optimizer.zero_grad()
        function(*args)[0].backward()
        optimizer.step()
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    return peaks[-1] - peaks[steps // 10]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["start", "planning", "depth", "growth"])
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--warm-rounds", type=int, default=3)
    options = parser.parse_args()
    if options.what == "start":
        rows = [start_times(name, options.warm_rounds) for name in options.models or WORKLOADS]
        headers = ["Model", "Stock cold, s", "Cold ratio", "Stock warm, s", "Warm ratio"]
        print(tabulate(rows, headers, tablefmt="github", floatfmt=".2f"))
    elif options.what == "planning":
        rows = [in_new_process(planning, name) for name in options.models or MODELS]
        headers = ["Model", "First step, s", "Planning, s", "Share"]
        print(tabulate(rows, headers, tablefmt="github", floatfmt=".2f"))
    elif options.what == "depth":
        few, many = (in_new_process(first_step_at, layers) for layers in (12, 48))
        print(f"First step: {few:.0f} s for 12 layers, {many:.0f} s for 48: {many / few:.2f} times")
    else:
        print(f"From step 100 to step 1,000 the peak grew by {growth(1000):.1f} MiB")


if __name__ == "__main__":
    main()
