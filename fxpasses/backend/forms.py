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
from .rehearsal import rehearsed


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

    def __init__(
        self, menu: Menu, compile_half: Callable[..., Any], generates_code: bool, is_eager: bool
    ) -> None:
        self._is_eager = is_eager
        self.menu, self._compile, self._generates_code = menu, compile_half, generates_code
        self.forward = functools.cache(self._forward_at)
        self.backward = functools.cache(self._backward_at)
        self.remaking = functools.cache(self._remaking)

    def take_forward(self, half: GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        self._forward = _Half(_torch.graphs.copy_graph_module(half), _examples(half), options)
        self._whole_forward = self._compile(half, inputs, **options)
        self._strides = _torch.inductor.chosen_output_strides()
        self.menu.forward.settle(rehearsed(self._whole_forward, self._forward.inputs))
        return _torch.inductor.boxed(functools.partial(run_forward, self))

    def take_backward(self, half: GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        # Backward is compiled before forward runs, when `retain_graph` is not known.
        _torch.inductor.donate_no_buffers()
        self._backward = _Half(half, inputs, options)
        self._pair = Rejoined(self._forward.graph_module, half, self.menu.num_saved)
        sizes = sum(map(is_symbolic, self._pair.saved))
        if self._generates_code:
            self.menu.prepare = self._prepare
            for index in range(len(self.menu.levels) if sizes else 0):
                self._prepare(index, self.menu.remaking is not None)
        else:
            for profile in self.menu.profiles():
                profile.settle(None, has_traced_strides=self._is_eager)
        return _torch.inductor.boxed(functools.partial(run_backward, self, sizes))

    def _prepare(self, index: int, remakes: bool) -> bool:
        level, remaking = self.menu.levels[index], self.menu.remaking if remakes else None
        if level.backward.is_settled and (remaking is None or remaking.profile.is_settled):
            return False
        self.backward(index)
        self.forward(index if level.lean_forward else 0)
        if remaking:
            self.remaking()
        return True

    def _forward_at(self, index: int) -> Code:
        source, count, level = self._forward, self.menu.num_saved, self.menu.levels[index]
        if level.lean_forward is None:
            return self._whole_forward
        with source.resumed():
            half = forward_of(source.graph_module, count, level, is_compiled=not self._is_eager)
            _lay_out_saved(half, count, self._strides, level.dropped)
            code = self._compile(half, source.inputs, **source.options)
            level.lean_forward.settle(rehearsed(code, source.inputs))
        return code

    def _backward_at(self, index: int) -> Code:
        source, pair, level = self._backward, self._pair, self.menu.levels[index]
        with source.resumed():
            half = backward_of(pair, level, is_compiled=not self._is_eager)
            inputs = list(source.inputs)  # They have the strides that forward's code chose.
            for position in map(pair.positions.__getitem__, level.dropped):
                inputs[position] = _examples(half)[position]
            code = self._compile(half, inputs, **source.options)
            owned = [pair.positions[place] for place in pair.owned() - level.dropped]
            level.backward.settle(rehearsed(code, inputs, owned))
        return code

    def _remaking(self) -> Code:
        source, remaking = self._backward, self.menu.remaking
        assert remaking is not None
        with source.resumed():
            half = _torch.graphs.copy_graph_module(remaking.graph_module)
            inputs = [source.inputs[self._pair.positions[place]] for place in remaking.places]
            _torch.inductor.keep_output_strides(half, list(range(len(remaking.outputs))))
            code = self._compile(half, inputs, cudagraphs=_torch.BoxedBool(False))
            remaking.profile.settle(rehearsed(code, inputs))
        return code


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
