"""Memory and time of a training step, measured from outside the backend."""

import gc
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile, record_function

MIB = 2**20


class Memory(NamedTuple):
    held: int  # Bytes alive when backward starts.
    peak: int


def memory(forward: Callable[[], torch.Tensor], device: str = "cpu") -> Memory:
    """What one step allocates. Weights and inputs exist beforehand and are left out."""
    return _memory(forward, lambda loss: loss.backward(), device)


def peak_of(step: Callable[[], object], device: str = "cpu") -> int:
    return _memory(step, lambda _: None, device).peak


def _memory(forward: Callable[[], Any], backward: Callable[[Any], None], device: str) -> Memory:
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        loss = forward()
        held = torch.cuda.memory_allocated() - start
        backward(loss)
        return Memory(held, torch.cuda.max_memory_allocated() - start)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        loss = forward()
        with record_function("backward_starts"):
            pass
        backward(loss)
    alive = held = peak = 0
    for event in sorted(trace.profiler.kineto_results.events(), key=lambda e: e.start_ns()):
        if event.name() == "[memory]":
            alive += event.nbytes()
            peak = max(peak, alive)
        elif event.name() == "backward_starts":
            held = alive
    return Memory(held, peak)


def time_ratios(
    steps: Mapping[str, Callable[[], object]], peer: str, rounds: int, repeats: int = 1
) -> dict[str, float]:
    """Each step's median time over the peer's, in rounds that alternate their order."""

    def seconds(step: Callable[[], object]) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    names = list(steps)
    times = [{name: seconds(steps[name]) for name in names[:: (-1) ** i]} for i in range(rounds)]
    return {name: statistics.median(t[name] / t[peer] for t in times) for name in names}


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """So that nothing which an earlier call loaded or cached in memory helps this one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()
