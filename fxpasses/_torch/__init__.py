"""Every private torch import and version difference, one module a subject.

Each name in `SYMBOLS` is an attribute of this package.
"""

from typing import Any

from . import (
    aot_cache,
    dynamo,
    fsdp,
    graphs,
    inductor,
    operators,
    partitioner,
    sizes,
    state,
    tracing,
    wrapper,
)
from .symbols import SYMBOLS, load


def __getattr__(name: str) -> Any:
    if name not in SYMBOLS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = load(name)
    return globals()[name]
