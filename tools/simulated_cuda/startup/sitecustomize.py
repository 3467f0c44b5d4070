"""Adapts Inductor in each process of a simulated command, when its modules are first imported."""

import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType

from tools.simulated_cuda.inductor import ADAPTERS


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
