"""What a loop over chunks computes. It travels as text, so that Inductor's caches can store it."""

import base64
import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from ..graph.rounding import round_before_ties

Body = Callable[..., object]


class Columns(NamedTuple):
    """A matrix with a row for each of the heads' rows."""

    dtype_name: str
    head: int | None  # The head that it is as wide as.
    fixed_width: int = 0  # If there is none.

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype_name)

    def width(self, widths: Sequence[Any]) -> Any:
        return self.fixed_width if self.head is None else widths[self.head]


class Tail(NamedTuple):
    """A matmul that reads a buffer, once the body has filled it."""

    buffer: int
    sums_rows: bool  # As a weight's gradient does. Otherwise it sums the classes.
    is_transposed: bool  # Whether its result has the factor's dimension first.


class Program(NamedTuple):
    # Python for `forward(self, *buffers, *inputs, *results)`, which writes to its arguments.
    source: str
    buffers: tuple[Columns, ...]  # The heads' come first.
    results: tuple[Columns, ...]
    tails: tuple[Tail, ...]
    temporaries: int  # The bytes that the body allocates for each element of a chunk.
    by_classes: bool
    is_compiled: bool

    def adds_up(self, tail: Tail) -> bool:
        """Whether each chunk adds to all of the tail's result, or makes a part of it."""
        return tail.sums_rows != self.by_classes

    def text(self) -> str:
        # Inductor's C++ wrapper does not escape a string.
        return base64.b64encode(json.dumps(self).encode()).decode()

    @staticmethod
    @functools.cache
    def parse(text: str) -> "Program":
        source, buffers, results, tails, *settings = json.loads(base64.b64decode(text))
        columns = (tuple(Columns(*each) for each in group) for group in (buffers, results))
        return Program(source, *columns, tuple(Tail(*each) for each in tails), *settings)  # type: ignore[call-arg, arg-type]


@functools.cache
def uncompiled_body(program: Program) -> Body:
    names = {"torch": torch, "inf": math.inf, "nan": math.nan, "device": torch.device}
    exec(program.source, names)
    forward: Any = names["forward"]
    return functools.partial(forward, None)


@functools.cache
def compiled_body(program: Program) -> Body:
    """It is compiled when it first runs, for chunks of any length."""
    forms: dict[object, list[_torch.inductor.Code]] = {}

    def run(*args: Tensor) -> object:
        rows, classes = args[0].shape
        if rows == 1 or classes == 1:  # Nothing would tell a broadcast from a chunk's own size.
            return uncompiled_body(program)(*args)
        # Only a loop over classes has no other sizes than these two.
        varying = [
            [n != 1 and (not dim or program.by_classes) for dim, n in enumerate(t.shape)]
            for t in args
        ]
        known = forms.setdefault(tuple(map(_form, args, varying)), [])
        code = next((code for code in known if code.accepts(args[0].shape)), None)
        if code is None:
            body = uncompiled_body(program)
            code = _torch.inductor.compile_writing(body, args, varying, round_before_ties)
            known.append(code)
        return code.run(*args)

    return run


def _form(tensor: Tensor, varying: Sequence[bool]) -> object:
    """What generated code takes for granted, beside its guards."""
    sizes = tuple(None if v else n for v, n in zip(varying, tensor.shape, strict=True))
    steps = tuple(step for n, step in zip(tensor.shape, tensor.stride(), strict=True) if n != 1)
    return sizes, steps, tensor.device, tensor.dtype
