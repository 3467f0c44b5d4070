"""Compiling the forms of a segment's halves that a budget may ask for."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule

from .. import _torch
from ..graph.builder import Builder
from ..graph.nodes import example_sizes, outputs, tensor_of, value_of
from ..graph.strides import inverse_order, is_dense_in
from ..memory.levels import Menu
from ..passes.repeat_within_budget import backward_of, forward_of
from ..passes.repeat_within_budget.rejoined import Rejoined, is_symbolic
from ..runtime.forms import Code, run_backward, run_forward


@dataclass
class _Half:
    """What AOTAutograd gave Inductor to compile."""

    graph_module: GraphModule
    inputs: Sequence[Any]
    options: dict[str, Any]
    resumed: Callable[[], Any] = field(default_factory=_torch.inductor.resumable)


class LazyForms:
    """A form is compiled when a step first needs it.

    With symbolic sizes all are compiled at once, since only then can Dynamo check their guards.
    """

    def __init__(self, menu: Menu, compile_half: Callable[..., Any], generates_code: bool) -> None:
        self.menu, self._compile, self._generates_code = menu, compile_half, generates_code
        self.forward = functools.cache(self._forward_at)
        self.backward = functools.cache(self._backward_at)
        self.remaking = functools.cache(self._remaking)

    def take_forward(self, half: GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        self._forward = _Half(_torch.graphs.copy_graph_module(half), _examples(half), options)
        # A lean forward has to lay out what it saves as this one does, and is told only the order.
        has_lean = any(level.lean_forward for level in self.menu.levels)
        with _torch.inductor_config.patch({"comprehensive_padding": False} if has_lean else {}):
            self._whole_forward = self._compile(half, inputs, **options)
        self._strides = _torch.inductor.chosen_output_strides()
        return _torch.inductor.boxed(functools.partial(run_forward, self))

    def take_backward(self, half: GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        self._backward = _Half(half, inputs, options)
        self._pair = Rejoined(self._forward.graph_module, half, self.menu.num_saved)
        sizes = sum(map(is_symbolic, self._pair.saved))
        for index, level in enumerate(self.menu.levels if sizes else ()):
            self.backward(index)
            self.forward(index if level.lean_forward else 0)
        if sizes and self.menu.remaking:
            self.remaking()
        return _torch.inductor.boxed(functools.partial(run_backward, self, sizes))

    def _forward_at(self, index: int) -> Code:
        if not index:
            return self._whole_forward
        source, count = self._forward, self.menu.num_saved
        with source.resumed(), _torch.inductor_config.patch(comprehensive_padding=False):
            level = self.menu.levels[index]
            half = forward_of(source.graph_module, count, level, is_compiled=self._generates_code)
            _lay_out_saved(half, count, self._strides, level.dropped)
            return self._compile(half, source.inputs, **source.options)

    def _backward_at(self, index: int) -> Code:
        source, level = self._backward, self.menu.levels[index]
        with source.resumed():
            half = backward_of(self._pair, level, is_compiled=self._generates_code)
            emptied = {self._pair.received[place] for place in level.dropped}
            given = source.graph_module.graph.find_nodes(op="placeholder")
            # AOTAutograd's examples have the strides that forward's code chose.
            choices = zip(given, _examples(half), source.inputs, strict=True)
            inputs = [empty if node in emptied else real for node, empty, real in choices]
            return self._compile(half, inputs, **source.options)

    def _remaking(self) -> Code:
        remaking = self.menu.remaking
        assert remaking is not None
        half = _torch.graphs.copy_graph_module(remaking.graph_module)
        strides = self._strides[-self.menu.num_saved :] or [None] * self.menu.num_saved
        with self._forward.resumed():
            pairs = zip(remaking.places, _examples(half), strict=True)
            inputs = [_laid_out(example, strides[place]) for place, example in pairs]
            _torch.inductor.keep_output_strides(half, list(range(len(remaking.outputs))))
            return self._compile(half, inputs, cudagraphs=_torch.BoxedBool(False))


def _laid_out(example: Any, strides: Sequence[Any] | None) -> Any:
    """As forward's code leaves it. That code pads only sizes that are not symbolic."""
    if not isinstance(example, torch.Tensor) or strides is None:
        return example
    if example_sizes(example.stride()) == example_sizes(strides):
        return example
    with example.fake_mode:  # type: ignore[attr-defined]
        if all(isinstance(size, int) for size in example.shape):
            return example.new_empty_strided(example.shape, example_sizes(strides))
        order = _order(strides)
        return example.permute(order).contiguous().permute(inverse_order(order))


def _order(strides: Sequence[Any]) -> list[int]:
    return sorted(range(len(strides)), key=example_sizes(strides).__getitem__, reverse=True)


def _examples(half: GraphModule) -> list[Any]:
    return [value_of(node) for node in half.graph.find_nodes(op="placeholder")]


def _lay_out_saved(
    half: GraphModule, count: int, strides: Sequence[Sequence[Any] | None], dropped: frozenset[int]
) -> None:
    results = outputs(half.graph)
    first = len(results) - count
    for index in range(first, len(strides)):
        node, wanted = results[index], example_sizes(strides[index] or ())
        tensor: torch.Tensor | None = tensor_of(node)
        if tensor is None or index - first in dropped or example_sizes(tensor.stride()) == wanted:
            continue
        order = _order(wanted)
        if not is_dense_in(tensor, order):
            build = Builder(half.graph.output_node(), origin=node)
            dense = build.contiguous_copy(build.permute(node, order))
            results[index] = build.permute(dense, inverse_order(order))
    half.graph.output_node().args = (tuple(results),)
    half.recompile()
    _torch.inductor.keep_output_strides(half, list(range(first, len(results))))
