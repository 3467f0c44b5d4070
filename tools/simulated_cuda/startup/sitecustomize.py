"""Adapts some modules in each process of a simulated command, when they are first imported."""

import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType

from tools.simulated_cuda import inductor, library, ordering

HOST_BYTES = 256 * 2**30


def with_a_large_host(pool: ModuleType) -> None:
    """Pinned memory is address space alone, so this machine's own memory is no limit to it."""
    pool.free_on_host = lambda ranks=None: HOST_BYTES - library.pinned_bytes()


ADAPTERS = inductor.ADAPTERS | {
    "torch": ordering.listen,
    "torch._inductor.output_code": ordering.watch_graphs,
    "fxpasses.runtime.offload.pool": with_a_large_host,
}


class AdaptingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        ADAPTERS[self.name](module)


class AdaptingFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in ADAPTERS:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        spec.loader = AdaptingLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, AdaptingFinder())
