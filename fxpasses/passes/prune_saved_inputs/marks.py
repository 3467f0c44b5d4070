"""The table of arguments that backward operators read only for their metadata."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ... import _torch
from ...errors import FxPassesError, UnsafeRewriteError
from ...graph.nodes import bind
from .fingerprint import fingerprint

aten = torch.ops.aten

Condition = Callable[[Mapping[str, Any]], bool]


@dataclass(frozen=True, eq=False)
class Mark:
    """A promise that `op` reads only the size, strides, dtype and device of one argument."""

    op: Any
    argument: str
    when: Condition | None = None

    def holds(self, arguments: Mapping[str, Any]) -> bool:
        return self.when is None or bool(self.when(arguments))

    def remove(self) -> None:
        """Withdraw the mark from graphs compiled from now on."""
        if self in _user_marks:
            _user_marks.remove(self)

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
            try:
                torch.testing.assert_close(actual, expected, equal_nan=True)
            except AssertionError as difference:
                raise UnsafeRewriteError(
                    f"wrong mark: {self.op} reads the values of `{self.argument}`"
                ) from difference

    def _call(self, arguments: Mapping[str, Any]) -> list[Any]:
        with torch.no_grad(), torch.random.fork_rng():
            results = _torch.pytree.tree_leaves(self.op(**arguments))
        # Results that nobody asked for are left uninitialised.
        wanted = arguments.get("output_mask") if self.op.namespace == "aten" else None
        return [r for r, keep in zip(results, wanted, strict=True) if keep] if wanted else results


def _fillers(tensor: torch.Tensor) -> list[torch.Tensor]:
    """NaN shows arithmetic. The other values show comparisons, which NaN may slip through."""
    inexact = tensor.is_floating_point() or tensor.is_complex()
    values = (float("nan"), 0, 1e4, -1e4) if inexact else (0, 1)
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    return [
        tensor.new_full((length,), value).as_strided(tensor.shape, tensor.stride())
        for value in values
    ]


def _unwanted(index: int) -> Condition:
    return lambda call: not call["output_mask"][index]


def _affine_without_weight_gradient(call: Mapping[str, Any]) -> bool:
    return not call["train"] and not call["output_mask"][1]


BUILTIN_MARKS = (
    # A product needs each factor only for the other's gradient.
    Mark(aten.convolution_backward.default, "input", _unwanted(1)),
    Mark(aten.convolution_backward.default, "weight", _unwanted(0)),
    Mark(aten.native_batch_norm_backward.default, "input", _affine_without_weight_gradient),
    # These spread the gradient by shape or by saved indices.
    Mark(aten.avg_pool2d_backward.default, "self"),
    Mark(aten.avg_pool3d_backward.default, "self"),
    Mark(aten._adaptive_avg_pool2d_backward.default, "self"),
    Mark(aten._adaptive_avg_pool3d_backward.default, "self"),
    Mark(aten.max_pool2d_with_indices_backward.default, "self"),
    Mark(aten.max_pool3d_with_indices_backward.default, "self"),
    Mark(aten.adaptive_max_pool2d_backward.default, "self"),
    Mark(aten.adaptive_max_pool3d_backward.default, "self"),
    Mark(aten.fractional_max_pool2d_backward.default, "self"),
    Mark(aten.fractional_max_pool3d_backward.default, "self"),
    Mark(aten.reflection_pad1d_backward.default, "self"),
    Mark(aten.reflection_pad2d_backward.default, "self"),
    Mark(aten.reflection_pad3d_backward.default, "self"),
    Mark(aten.replication_pad1d_backward.default, "self"),
    Mark(aten.replication_pad2d_backward.default, "self"),
    Mark(aten.replication_pad3d_backward.default, "self"),
    Mark(aten.nll_loss_backward.default, "self"),
    Mark(aten.nll_loss2d_backward.default, "self"),
)

_user_marks: list[Mark] = []


def marks_on(op: Any) -> list[Mark]:
    return [mark for mark in (*BUILTIN_MARKS, *_user_marks) if mark.op is op]


def marks_key() -> str | None:
    """The users' marks as text, or None if a condition's meaning could change unseen."""
    return fingerprint([(str(mark.op), mark.argument, mark.when) for mark in _user_marks])


def mark_no_need_buffer(op: Any, argument: str, when: Condition | None = None) -> Mark:
    """Declare that `op`, called in backward, reads only the metadata of `argument`.

    `when` gets the call's arguments by name, with fake tensors, and says if the mark holds.
    A wrong mark gives wrong gradients: test it with `Mark.verify`.
    """
    overload = _overload_of(op)
    parameters = _torch.operators.schema(overload).arguments
    valid = [
        parameter.name
        for parameter in parameters
        if str(parameter.type) in ("Tensor", "Optional[Tensor]") and parameter.alias_info is None
    ]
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
    _user_marks.append(mark)
    return mark


def _overload_of(op: Any) -> Any:
    if isinstance(op, _torch.CustomOpDef):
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
