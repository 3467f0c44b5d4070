"""What Inductor must do differently on a device that gives no values and no times.

Every process imports this file as it starts, so it imports torch only when called.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any


def _configure(config: ModuleType) -> None:
    config.dynamic_scale_rblock = False  # Decided by the registers that the driver reports.
    # With no combo kernels, its one effect is that each kernel carries the bytes that it moves.
    config.benchmark_combo_kernel = not config.combo_kernels


def _skip_autotuning(heuristics: ModuleType) -> None:
    unique_configs = heuristics.unique_configs
    heuristics.unique_configs = lambda configs: unique_configs(configs)[:1]


def _pad_without_timing(pad_mm: ModuleType) -> None:
    """Each unaligned matmul that Inductor would time is padded, as a large one is on a GPU."""
    pad_mm.get_do_bench = lambda: lambda function: 0.0
    pad_mm._skip_do_bench_times = True


def _fold_constants_on_host(joint_graph: ModuleType) -> None:
    """The folder runs kernels and reads their results. False zeros would erase live operators."""
    run = joint_graph.UniformValueConstantFolder.run

    def run_on_host(folder: Any) -> Any:
        from .host import ComputeOnHost

        with ComputeOnHost():
            return run(folder)

    joint_graph.UniformValueConstantFolder.run = run_on_host


ADAPTERS: dict[str, Callable[[ModuleType], None]] = {
    "torch._inductor.config": _configure,
    "torch._inductor.runtime.triton_heuristics": _skip_autotuning,
    "torch._inductor.fx_passes.pad_mm": _pad_without_timing,
    "torch._inductor.fx_passes.joint_graph": _fold_constants_on_host,
}
