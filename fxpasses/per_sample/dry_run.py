"""Running one sample to learn which operators the model and its loss call today.

A setting can live anywhere that Python can reach, but it matters only through the operators that
run and their arguments. So those, and not the settings, say whether a trace still holds.
"""

import ctypes
import hashlib
import pickle
import random
import sys
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from ..errors import UnsafeRewriteError
from ..graph.nodes import aten
from ..graph.storage import storage_of
from ..ops.dispatch import EagerMode, is_plain, written_tensors
from .batch import CONSTANTS, Batch, Tensors
from .subject import Subject


class DryRun(NamedTuple):
    """Two calls whose dry runs are equal can run the same graph."""

    steps: Hashable
    # Why no graph can stand for it, if that shows already.
    obstacle: str | None
    is_random_in_backward: bool
    is_random_in_python: bool


def dry_run_of(subject: Subject, batch: Batch) -> DryRun:
    """It also fills `subject.outside`. PyTorch's random state is as it was afterwards."""
    sample, python_random = batch.select([0]), _python_random_state()
    inputs = [*subject.tensors, *sample]
    subject.outside.clear()
    tape = _Tape(inputs, subject.outside)
    accelerators = {tensor.device for tensor in inputs if tensor.device.type != "cpu"}
    kind = next((device.type for device in accelerators), "cpu")
    with torch.random.fork_rng(accelerators, device_type=kind), tape:
        results = subject.loss_and_gradients(batch.form, subject.tensors, sample)
    is_random_in_python = _python_random_state() != python_random
    steps = *tape.steps, tape.describe(results), torch.get_default_dtype()
    return DryRun(steps, tape.obstacle, tape.is_random_in_backward, is_random_in_python)


def place_of(tensor: Tensor) -> Hashable:
    """Equal for tensors that show the same memory in the same way."""
    return (tensor.data_ptr(), _layout(tensor)) if is_plain(tensor) else id(tensor)


class _Tape(EagerMode):
    """Notes each operator's call, with numbers for tensors. It keeps no temporary alive."""

    def __init__(self, inputs: Tensors, outside: dict[Hashable, Tensor]) -> None:
        super().__init__()
        self.steps: list[Hashable] = [tuple(map(_layout, inputs))]
        self.obstacle: str | None = None
        self.is_random_in_backward = False
        self._inputs, self._outside = inputs, outside
        self._outside_numbers: dict[Hashable, int] = {}
        self._numbers: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._count = 0
        self._kept = {storage_of(tensor) for tensor in inputs if is_plain(tensor)}
        self._number(inputs)

    def call(self, op: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(op, _torch.OpOverload):
            self.obstacle = f"it calls {op.name()}, which hides the operators inside it"
        elif op is aten.lift_fresh.default:  # Made from a list or an array.
            self.steps.append((_layout(args[0]), _digest(args[0])))
        elif op is aten._cudnn_init_dropout_state.default:
            self.steps.append(op)  # It takes a new seed each time. The RNN's call has the rate.
        else:
            self.steps.append((op, self.describe(args), self.describe(tuple(kwargs.items()))))
            if _torch.tracing.in_backward() and _draws(op):
                self.is_random_in_backward = True
        if any(storage_of(tensor) in self._kept for tensor in written_tensors(op, args, kwargs)):
            raise UnsafeRewriteError(
                f"a hook or a custom backward writes to a tensor that outlives the sample ({op}), "
                "so a sample would change it without being clipped"
            )
        result = op(*args, **kwargs)
        self._number(result)
        return result

    def describe(self, value: Any) -> Hashable:
        if isinstance(value, Tensor):
            reference, number = self._numbers.get(id(value), (None, 0))
            return number if reference and reference() is value else self._from_outside(value)
        if isinstance(value, list | tuple):
            return tuple(map(self.describe, value))
        # As text, 1 differs from 1.0 and NaN equals itself.
        is_constant = isinstance(value, (*CONSTANTS, torch.layout, torch.memory_format))
        return repr(value) if is_constant else type(value).__name__

    def _number(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self._count += 1
            self._numbers[id(value)] = weakref.ref(value), self._count
        elif isinstance(value, list | tuple):
            for item in value:
                self._number(item)

    def _from_outside(self, tensor: Tensor) -> Hashable:
        place = place_of(tensor)
        self._outside.setdefault(place, tensor)
        if is_plain(tensor):
            self._kept.add(storage_of(tensor))
        else:
            self.obstacle = "it reads a sparse or nested tensor that is not a buffer"
        return self._outside_numbers.setdefault(place, len(self._outside_numbers)), _layout(tensor)


def _draws(op: Any) -> bool:
    """The backward of CUDA's fused attention is tagged too, but only replays a saved seed."""
    return torch.Tag.nondeterministic_seeded in op.tags and not op.name().endswith("_backward")


def _layout(tensor: Tensor) -> Hashable:
    if tensor.is_nested or tensor.layout != torch.strided:
        return tensor.layout, tensor.dtype, tensor.is_nested or tensor.shape
    lazy_bits = tensor.is_conj(), tensor.is_neg()
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, lazy_bits


def _digest(tensor: Tensor) -> bytes:
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    return hashlib.sha256(ctypes.string_at(dense.data_ptr(), dense.nbytes)).digest()


def _python_random_state() -> object:
    numpy_random = sys.modules.get("numpy.random")
    return random.getstate(), numpy_random and pickle.dumps(numpy_random.get_state(legacy=False))
