"""A digest of all that decides a pipeline's result."""

import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch

from ...ops.custom import registered
from ...ops.marks import user_marks
from .base import Pass

PACKAGE = Path(__file__).parents[2]
CONSTANTS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.memory_format)
FIXED_MODULES = ("torch", "math", "operator", "builtins")


def cache_key(passes: Iterable[object]) -> str | None:
    """None if some pass has no key, or if a user's function could change its meaning unseen."""
    facts: list[Any] = [*user_marks, *registered.values()]
    declared = [(str(each.op), *list(vars(each).values())[1:]) for each in facts]
    if (text := fingerprint(declared)) is None:
        return None
    digest = hashlib.sha256(_source_digest() + text.encode())
    for item in passes:
        if not isinstance(item, Pass) or (key := item.cache_key()) is None:
            return None
        kind = type(item)
        digest.update(repr((kind.__module__, kind.__qualname__, item.stage, key)).encode())
    return digest.hexdigest()


@functools.cache
def _source_digest() -> bytes:
    digest = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


def fingerprint(value: object, depth: int = 8) -> str | None:
    """None if `value` can reach state that may change unseen, such as an object's attributes."""
    if isinstance(value, CONSTANTS):
        return repr(value)
    if isinstance(value, ModuleType):
        return value.__name__ if value.__name__ in FIXED_MODULES else None
    if isinstance(value, BuiltinFunctionType):
        return value.__qualname__ if isinstance(value.__self__, ModuleType) else None
    parts = _parts(value) if depth else None
    if parts is None:
        return None
    prints = [fingerprint(part, depth - 1) for part in parts]
    if None in prints:
        return None
    return repr(sorted(map(str, prints)) if isinstance(value, frozenset) else prints)


def _parts(value: object) -> list[object] | None:
    if isinstance(value, tuple | list | frozenset):
        return list(value)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, *value.co_consts]
    if isinstance(value, FunctionType):
        names = sorted(_names(value.__code__) & value.__globals__.keys())
        reached = [value.__globals__[name] for name in names]
        reached += [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *reached]
    return None


def _names(code: CodeType) -> set[str]:
    nested = (_names(const) for const in code.co_consts if isinstance(const, CodeType))
    return set(code.co_names).union(*nested)
