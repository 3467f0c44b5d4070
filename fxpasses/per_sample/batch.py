"""A batch of inputs and targets, as a list of tensors with the samples first."""

import enum
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..errors import FxPassesError

Tensors = Sequence[Tensor]

CONSTANTS = (type(None), int, float, str, torch.dtype, torch.device, numbers.Number, enum.Enum)


class Batch:
    def __init__(self, inputs: Any, target: Any) -> None:
        if isinstance(inputs, Mapping):
            call = (), dict(inputs)
        else:
            call = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}
        target = dict(target) if isinstance(target, Mapping) else target
        leaves, structure = _torch.pytree.tree_flatten((*call, target))
        self.tensors = [leaf.detach() for leaf in leaves if isinstance(leaf, Tensor)]
        self.form = Form(leaves, structure)
        for leaf in leaves:
            if not isinstance(leaf, (Tensor, *CONSTANTS)):
                raise FxPassesError(
                    f"the batch holds a {type(leaf).__name__}; it takes tensors and constants, "
                    "in tuples, lists and dicts"
                )
        if any(tensor.layout != torch.strided or tensor.is_nested for tensor in self.tensors):
            raise FxPassesError("the batch holds a sparse or nested tensor; it takes dense ones")
        sizes = {tensor.shape[:1] for tensor in self.tensors}
        if len(sizes) != 1 or () in sizes:
            shapes = [list(tensor.shape) for tensor in self.tensors]
            raise FxPassesError(
                "the inputs and the target must be tensors with the same first dimension, the "
                f"batch, but their shapes are {shapes}"
            )
        self.size = self.tensors[0].size(0)
        # What a sample's tensors look like.
        self.signature = tuple((t.shape[1:], t.dtype, t.device) for t in self.tensors)

    def select(self, samples: Sequence[int]) -> list[Tensor]:
        """Copies, in one layout whatever the batch's is."""
        chosen = (tensor[list(samples)] for tensor in self.tensors)
        return [tensor.clone(memory_format=torch.contiguous_format) for tensor in chosen]


class Form:
    """Where the tensors go among the arguments. It holds none of them."""

    def __init__(self, leaves: list[Any], structure: Any) -> None:
        self._leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self._structure = structure

    def filled(self, tensors: Tensors) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
        """The model's args and kwargs, and the target."""
        rest = iter(tensors)
        leaves = [next(rest) if leaf is Tensor else leaf for leaf in self._leaves]
        return _torch.pytree.tree_unflatten(leaves, self._structure)
