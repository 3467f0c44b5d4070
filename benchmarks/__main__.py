"""Every figure of docs/benchmarks.md, in one run from empty caches.

Tracing and compiling take most of the time, and keep only one core busy. So each command gets a
core and a thread of its own, and several run at once.
"""

import argparse
import os
import queue
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .measure import progress

MODELS = ["resnet", "sft_lora", "preference", "long_context", "bert", "vit"]
# By the name of its output, each command. The longest come first.
COMMANDS = {
    "trainers": "trainers",
    **{name: f"memory deep_{name} --output {{folder}}/{name}.json" for name in MODELS},
    "start": "cost start gpt2 resnet --warm-rounds 1",
    "losses": "losses --rounds 7",
    "private_step": "private_step --rounds 15",
    "contrastive": "contrastive --chart {folder}/contrastive.svg",
    "inspection": "inspection --rounds 1",
    "safe_views": "safe_views",
    "unsafe_view": "unsafe_view",
}


def run(name: str, command: str, folder: Path, cores: "queue.Queue[int]") -> bool:
    core, start = cores.get(), time.monotonic()
    module, *arguments = (word.format(folder=folder) for word in command.split())
    with (
        tempfile.TemporaryDirectory() as cache,
        (folder / f"{name}.md").open("w") as results,
        (folder / f"{name}.log").open("w") as log,
    ):
        alone = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        status = subprocess.call(
            ["taskset", "-c", str(core), sys.executable, "-m", f"benchmarks.{module}", *arguments],
            stdout=results,
            stderr=log,
            env=os.environ | alone | {"TORCHINDUCTOR_CACHE_DIR": cache},
        )
    cores.put(core)
    progress(f"{name} {'failed after' if status else 'took'} {time.monotonic() - start:.0f} s")
    return not status


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("folder", type=Path, help="for the tables, the logs and the charts")
    parser.add_argument("--models", action="store_true", help="run the deep models alone")
    parser.add_argument("--cores", type=int, default=2, help="how many commands run at once")
    options, start, cores = parser.parse_args(), time.monotonic(), queue.Queue[int]()
    if options.cores < 1:
        parser.error("--cores must be at least 1")
    options.folder.mkdir(parents=True, exist_ok=True)
    for core in sorted(os.sched_getaffinity(0))[: options.cores]:
        cores.put(core)
    commands = [each for each in COMMANDS.items() if each[0] in MODELS or not options.models]
    with ThreadPoolExecutor(cores.qsize()) as pool:
        passed = [*pool.map(lambda each: run(*each, options.folder, cores), commands)]
    chart = " ".join(["chart", *(f"{{folder}}/{n}.json" for n in MODELS), "{folder}/memory.svg"])
    passed.append(run("chart", chart, options.folder, cores))
    progress(f"The run took {(time.monotonic() - start) / 60:.0f} minutes.")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
