"""Text that changes whenever a small function's behaviour could."""

from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType

import torch

CONSTANTS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.memory_format)
FIXED_MODULES = ("torch", "math", "operator", "builtins")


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
