"""A loop's body as code. Inductor compiles it once for tiles of any length, when it first runs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from ... import _torch, config
from ...graph.values import example_sizes, tensors_in
from ...liveness.dry_run import trace_allocations
from ...liveness.lifetimes import Profile
from ...ops.registry import POINTWISE
from ...ops.rounding import HALF, round_before_ties
from .products import add_product, grouped_mm
from .program import Size, TileProgram, resolved


class BodyCode:
    def __init__(self, program: TileProgram) -> None:
        names: dict[str, Any] = {
            "torch": torch,
            "inf": math.inf,
            "nan": math.nan,
            "device": torch.device,
        }
        exec(program.source, names)
        self.uncompiled = functools.partial(names["forward"], None)
        self._program, self._operands = program, (*program.inputs, *program.results)
        self._variants: dict[object, list[_torch.inductor.Code]] = {}

    def __call__(
        self, length: int, sizes: Sequence[int], wholes: Sequence[Tensor], device: torch.device
    ) -> tuple[Callable[..., object], int]:
        """What runs on tiles of this length from these tensors, and the bytes that it takes."""
        if not self._program.is_compiled:
            return functools.partial(self.uncompiled, length, *sizes), 0
        # Triton reads several elements at once only along lengths that it knows to be multiples.
        unit = config.KNOWN_MULTIPLE if device.type != "cpu" else 1
        unit = unit if length > unit and length % unit == 0 else 1
        values, forms = [length // unit, *sizes], []
        for operand, whole in zip(self._operands, wholes, strict=True):
            strides, flags = example_sizes(whole.stride()), operand.varying_strides
            if operand.dim is not None:
                step, size = strides[operand.dim], example_sizes(whole.shape)[operand.dim]
                outer = max(1, resolved(operand.around, sizes)[0])
                varies = flags[operand.dim] or isinstance(operand.shape[operand.dim], str)
                strides = tuple(operand.tiled(strides, step * size // outer, step))
                flags = operand.tiled(flags, varies, flags[operand.dim])
            form: list[Size] = []
            for stride, varies in zip(strides, flags, strict=True):
                form.append(str(len(values)) if varies else stride)
                values += [stride] if varies else []
            forms.append(tuple(form))
        # Code takes a size of 0 or 1 for a constant.
        known = self._variants.setdefault((*forms, *(min(n, 2) for n in values), unit, device), [])
        code = next((code for code in known if code.accepts(tuple(values))), None)
        if code is None:
            known.append(code := self._compile(values, unit, len(sizes), forms, device))
        return functools.partial(code.run, *values), code.nbytes(tuple(values))

    def _compile(
        self,
        values: Sequence[int],
        unit: int,
        count: int,
        forms: Sequence[Sequence[Size]],
        device: torch.device,
    ) -> "_torch.inductor.Code":
        def examples(symbols: Sequence[Any]) -> list[Tensor]:
            length, sizes, found = symbols[0] * unit, symbols[1:], []
            for operand, form in zip(self._operands, forms, strict=True):
                outer, inner = resolved(operand.around, sizes)
                shape = operand.tiled(resolved(operand.shape, sizes), outer, length * inner)
                like: Any = {
                    "dtype": operand.dtype,
                    "device": "cpu" if operand.is_on_host else device,
                }
                found.append(torch.empty_strided(shape, resolved(form, symbols), **like))
            return found

        def function(*args: Any) -> object:
            return self.uncompiled(args[0] * unit, *args[1 : 1 + count], *args[len(values) :])

        return _torch.inductor.compile_writing(function, values, examples, self._round, _measure)

    def _round(self, graph: Graph) -> None:
        """Pinned loops have to agree on each value, however their kernels are fused."""
        round_before_ties(graph)
        if self._program.is_pinned:
            pointwise = (node for node in graph.nodes if node in POINTWISE)
            touched = ((n, tensors_in([n, *n.all_input_nodes])) for n in pointwise)
            _torch.inductor.keep_rounding(
                n for n, ts in touched if any(t.dtype in HALF for t in ts)
            )


def _measure(code: Any, inputs: Sequence[Any]) -> Callable[[], int]:
    (profile := Profile()).settle(trace_allocations(code, inputs))
    return profile.peak


@functools.cache
def code_of(program: str) -> BodyCode:
    add_product(), grouped_mm()  # Its source calls them by name.
    return BodyCode(TileProgram.parse(program))
