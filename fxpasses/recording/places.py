"""Where each of Dynamo's graphs stands in the user's step."""

from collections.abc import Callable, Sequence
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from .. import _torch
from ..graph.nodes import tensor_of
from ..graph.storage import storage_of


class Place(NamedTuple):
    label: str
    activations: tuple[int, ...]  # The inputs that an earlier graph computed, and did not save.
    ends_forward: bool  # If so, the caller is taken to hold its outputs through backward.


def _is_held_by_autograd(tensor: torch.Tensor) -> bool:
    kept = [t for t in _torch.tensors.saved_by(tensor.grad_fn) if type(t) is torch.Tensor]
    return storage_of(tensor) in map(storage_of, kept)


class Places:
    def __init__(
        self, is_saved_by_its_maker: Callable[[torch.Tensor], bool] = _is_held_by_autograd
    ) -> None:
        self._is_saved_by_its_maker = is_saved_by_its_maker
        self._entry_code: CodeType | None = None

    def of(self, graph_module: GraphModule, inputs: Sequence[Any]) -> Place:
        """For the graph that Dynamo is compiling. The first graph's inputs are the model's own."""
        code = _torch.dynamo.compiling_code()
        self._entry_code = self._entry_code or code
        later = enumerate(() if code is self._entry_code else inputs)
        activations = tuple(index for index, value in later if self._is_activation(value))
        return Place(_label(code), activations, not _torch.dynamo.ends_in_graph_break(graph_module))

    def _is_activation(self, value: Any) -> bool:
        if tensor_of(value) is None or value.grad_fn is None:
            return False
        # A subclass may have no storage to compare.
        return not (type(value) is torch.Tensor and self._is_saved_by_its_maker(value))


def _label(code: CodeType | None) -> str:
    if code is None:
        return "graph"
    name = code.co_name.replace("torch_dynamo_resume_in_", "").replace("_at_", " from line ")
    is_generated = code.co_filename.startswith("<eval_with_key>")
    place = "an FX graph" if is_generated else Path(code.co_filename).name
    return f"{name} in {place}{'' if torch.is_grad_enabled() else ', no gradients'}"
