"""The table of arguments that backward operators read only for their metadata."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .. import _torch
from ..errors import FxPassesError, UnsafeRewriteError
from ..graph.nodes import aten, bind
from .formulas import Arguments

Condition = Callable[[Arguments], bool]


@dataclass(frozen=True, eq=False)
class Mark:
    """A promise that `op` reads only the size, strides, dtype and device of one argument."""

    op: Any
    argument: str
    when: Condition | None = None

    def holds(self, arguments: Arguments) -> bool:
        return self.when is None or bool(self.when(arguments))

    def remove(self) -> None:
        """Withdraw the mark from graphs compiled from now on."""
        if self in user_marks:
            user_marks.remove(self)

    def verify(self, /, *args: Any, **kwargs: Any) -> None:
        """Call the operator with these arguments, then with other values in the marked one.

        Raises `UnsafeRewriteError` if any result changes.
        """
        given = bind(self.op, args, kwargs)
        original = given[self.argument]
        if not isinstance(original, torch.Tensor) or not self.holds(given):
            raise FxPassesError(
                f"these arguments cannot test the mark on {self.op}: `{self.argument}` must be "
                "a tensor, and the mark's condition must hold"
            )
        expected = self._call(given)
        for filler in _fillers(original):
            actual = self._call(given | {self.argument: filler})
            claim = f"wrong mark: {self.op} reads the values of `{self.argument}`"
            assert_same(actual, expected, claim)

    def _call(self, arguments: Arguments) -> list[Any]:
        with torch.no_grad(), torch.random.fork_rng():
            results = _torch.pytree.tree_leaves(self.op(**arguments))
        # Results that nobody asked for are left uninitialised.
        wanted = arguments.get("output_mask") if self.op.namespace == "aten" else None
        return [r for r, keep in zip(results, wanted, strict=True) if keep] if wanted else results


def assert_same(actual: Any, expected: Any, otherwise: str) -> None:
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True)
    except AssertionError as difference:
        raise UnsafeRewriteError(otherwise) from difference


def _fillers(tensor: torch.Tensor) -> list[torch.Tensor]:
    """NaN shows arithmetic. The other values show comparisons, which NaN may slip through."""
    inexact = tensor.is_floating_point() or tensor.is_complex()
    values = (float("nan"), 0, 1e4, -1e4) if inexact else (0, 1)
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    storages = (tensor.new_full((length,), value) for value in values)
    return [storage.as_strided(tensor.shape, tensor.stride()) for storage in storages]


def _unwanted(index: int) -> Condition:
    return lambda call: not call["output_mask"][index]


def _is_frozen_in_eval(call: Arguments) -> bool:
    return not call["train"] and not call["output_mask"][1]


# These spread the gradient by shape or by saved indices.
_SPREADING = """avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d
    max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d
    fractional_max_pool2d fractional_max_pool3d reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d nll_loss nll_loss2d"""
BUILTIN_MARKS = (
    # A product needs each factor only for the other's gradient.
    Mark(aten.convolution_backward.default, "input", _unwanted(1)),
    Mark(aten.convolution_backward.default, "weight", _unwanted(0)),
    Mark(aten.native_batch_norm_backward.default, "input", _is_frozen_in_eval),
    *(Mark(getattr(aten, f"{name}_backward").default, "self") for name in _SPREADING.split()),
)

user_marks: list[Mark] = []


def mark_no_need_buffer(op: Any, argument: str, when: Condition | None = None) -> Mark:
    """Declare that `op`, called in backward, reads only the metadata of `argument`.

    `when` gets the call's arguments by name, with fake tensors, and says if the mark holds.
    A wrong mark gives wrong gradients: test it with `Mark.verify`.
    """
    overload = overload_of(op)
    parameters = _torch.operators.schema(overload).arguments
    tensors = (each for each in parameters if str(each.type) in ("Tensor", "Optional[Tensor]"))
    valid = [each.name for each in tensors if each.alias_info is None]
    if argument not in valid:
        raise FxPassesError(
            f"{overload} has no read-only tensor argument {argument!r}; "
            f"it has: {', '.join(valid) or 'none'}"
        )
    if when is not None and not callable(when):
        raise FxPassesError(
            f"when must be None or a function of the arguments by name, not {type(when).__name__}"
        )
    mark = Mark(overload, argument, when)
    user_marks.append(mark)
    return mark


def overload_of(op: Any) -> Any:
    if isinstance(op, torch.library.CustomOpDef):
        return _torch.operators.default_overload(op)
    if isinstance(op, _torch.OpOverloadPacket):
        if "default" not in op.overloads():
            raise FxPassesError(f"name one overload of {op}: {', '.join(op.overloads())}")
        return op.default
    if not isinstance(op, _torch.OpOverload):
        raise FxPassesError(
            f"op must be an operator from torch.ops or torch.library.custom_op, not {op!r}"
        )
    return op
