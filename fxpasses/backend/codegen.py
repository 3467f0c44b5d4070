"""Generating the code of a forward or a backward, and of each variant that a budget asks for."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .. import _torch
from ..graph.builder import Builder
from ..graph.joint import is_tangent
from ..graph.meta import KEEP_STRIDES, NO_REUSE
from ..graph.nodes import examples_of, inputs_of, outputs
from ..graph.segments import Boundary
from ..graph.strides import inverse_order, is_dense_in
from ..graph.values import example_sizes, is_symbolic, tensor_of
from ..liveness.dry_run import trace_allocations
from ..liveness.segment_chain import SegmentOptions
from ..planning.split_graph import SplitGraph
from ..planning.strategies import backward_for, forward_for
from ..runtime.budget.segment_state import Code
from ..scoped import collecting_rarely
from ..transforms import STRATEGIES
from .stages import Stages
from .stored_variants import storable_backward, storable_forward, storable_inference


@dataclass
class CodeGenerator:
    """It outlives the compile, so it must not hold the example inputs."""

    generates_code: bool  # Without it the graphs run their own operators.
    is_eager: bool

    @collecting_rarely()  # Backward is compiled later, when it first runs.
    def __call__(self, half: GraphModule, example_inputs: Any, **flags: Any) -> Any:
        if not self.generates_code:
            for own_pass in _torch.inductor.post_grad_passes() if self.is_eager else ():
                own_pass(half.graph)
            return _torch.inductor.as_output_code(half)
        # Inductor would pickle our decompositions into its cache key, fail, and not cache.
        flags.pop("get_decomp_fn", None)
        patches = {"allow_buffer_reuse": False} if NO_REUSE in half.graph.output_node().meta else {}
        with (
            _torch.inductor_config.patch(patches),
            _torch.functorch_config.patch(bundled_autograd_cache=False),  # Or it would not cache.
            _torch.inductor.generating(half, is_backward=bool(flags.get("is_backward"))),
        ):
            return _torch.compile_fx_inner(half, example_inputs, **flags)


@dataclass
class _Half:
    """What AOTAutograd gave Inductor to compile."""

    graph_module: GraphModule
    inputs: Sequence[Any]
    flags: dict[str, Any]
    resumed: Callable[[], Any] = field(default_factory=_torch.inductor.resumable)


class CompiledVariants:
    """A variant is compiled when a step first needs it.

    With symbolic sizes all are compiled at once, since only then can Dynamo check their guards.
    """

    def __init__(self, options: SegmentOptions, generator: CodeGenerator) -> None:
        self.options, self._generate = options, generator
        self.forward = functools.cache(self._forward_at)
        self.backward = functools.cache(self._backward_at)
        self.rerun = functools.cache(self._rerun)

    def take_forward(self, half: GraphModule, inputs: Sequence[Any], **flags: Any) -> None:
        self._forward = _Half(_torch.graphs.copy_graph_module(half), examples_of(half), flags)
        self._whole_forward = self._generate(half, inputs, **flags)
        self._strides = _torch.inductor.chosen_output_strides()
        self.options.forward.settle(trace_allocations(self._whole_forward, self._forward.inputs))

    def take_backward(self, half: GraphModule, inputs: Sequence[Any], **flags: Any) -> Any:
        # Backward is compiled before forward runs, when `retain_graph` is not known.
        _torch.inductor.donate_no_buffers()
        self._backward, options = _Half(half, inputs, flags), self.options
        halves, is_compiled = (self._forward.graph_module, half), not self._generate.is_eager
        self._graph = SplitGraph(halves, len(options.names), Boundary(), is_compiled=is_compiled)
        self._graph.names = options.names  # AOTAutograd may have renamed them since.
        sizes = sum(map(is_symbolic, self._graph.saved))
        if self._generate.generates_code:
            options.prepare = self._prepare
            for index in range(len(options.frontier) if sizes else 0):
                self._prepare(index, options.rerun is not None)
        else:
            for profile in options.profiles():
                profile.settle(None, has_traced_strides=not is_compiled)
        return storable_backward(self, sizes)

    def _prepare(self, index: int, reruns: bool) -> bool:
        option, rerun = self.options.frontier[index], self.options.rerun if reruns else None
        if option.backward.is_settled and (rerun is None or rerun.profile.is_settled):
            return False
        self.backward(index)
        self.forward(index)
        if rerun:
            self.rerun()
        return True

    def _forward_at(self, index: int) -> Code:
        source, option = self._forward, self.options.frontier[index]
        if option.lean_forward is None:
            return self._whole_forward
        with source.resumed():
            half = forward_for(option.plan, self._graph, STRATEGIES)
            _lay_out_saved(half, self._graph.num_outputs, self._strides, option.dropped)
            code = self._generate(half, source.inputs, **source.flags)
            option.lean_forward.settle(trace_allocations(code, source.inputs))
        return code

    def _backward_at(self, index: int) -> Code:
        source, graph, option = self._backward, self._graph, self.options.frontier[index]
        with source.resumed():
            half, _ = backward_for(option.plan, graph, STRATEGIES)
            inputs = list(source.inputs)  # They have the strides that forward's code chose.
            for position in map(graph.positions.__getitem__, option.dropped):
                inputs[position] = examples_of(half)[position]
            code = self._generate(half, inputs, **source.flags)
            owned = [graph.positions[slot] for slot in graph.owned() - option.dropped]
            tangents = (i for i, node in enumerate(inputs_of(half.graph)) if is_tangent(node))
            owned += tangents if self.options.frees_tangents else ()
            option.backward.settle(trace_allocations(code, inputs, owned))
        return code

    def _rerun(self) -> Code:
        source, rerun = self._backward, self.options.rerun
        assert rerun is not None
        with source.resumed():
            half = _torch.graphs.copy_graph_module(rerun.graph_module)
            inputs = [source.inputs[self._graph.positions[slot]] for slot in rerun.slots]
            _torch.inductor.keep_output_strides(half, list(range(len(rerun.outputs))))
            code = self._generate(half, inputs, cudagraphs=_torch.BoxedBool(False))
            rerun.profile.settle(trace_allocations(code, inputs))
        return code


@dataclass
class HalfCompiler:
    """Inductor's front end calls it with an inference graph, or with forward and then backward."""

    stages: Stages
    generate: CodeGenerator
    variants: CompiledVariants | None = None

    def __call__(self, half: GraphModule, inputs: Any, **flags: Any) -> Any:
        if flags.get("is_inference"):
            return self._inference(half, inputs, flags)
        if flags.get("is_backward"):
            take = self.variants.take_backward if self.variants else self.generate
            return take(half, inputs, **flags)
        results = enumerate(outputs(half.graph))
        marked = [i for i, node in results if isinstance(node, Node) and KEEP_STRIDES in node.meta]
        _torch.inductor.keep_output_strides(half, marked)
        if self.stages.options is None:
            return self.generate(half, inputs, **flags)
        self.variants = CompiledVariants(self.stages.options, self.generate)
        self.variants.take_forward(half, inputs, **flags)
        return storable_forward(self.variants, self.stages.seeds_read)

    def _inference(self, half: GraphModule, inputs: Any, flags: dict[str, Any]) -> Any:
        before = [tensor_of(node) for node in outputs(half.graph)]
        half = self.stages.inference(half)
        for index, result in enumerate(map(tensor_of, outputs(half.graph))):
            if result is not None and result is not before[index]:
                _torch.inductor.revise_output_strides(half, index, result)
        examples, code = examples_of(half), self.generate(half, inputs, **flags)
        if (options := self.stages.options) is None:
            return code
        options.forward.settle(trace_allocations(code, examples))
        return storable_inference(code, options, self.stages.seeds_read)


def _lay_out_saved(
    half: GraphModule, first: int, strides: Sequence[Sequence[Any] | None], dropped: frozenset[int]
) -> None:
    results = outputs(half.graph)
    for index in range(first, len(strides)):
        node, wanted = results[index], example_sizes(strides[index] or ())
        tensor: torch.Tensor | None = tensor_of(node)
        if tensor is None or index - first in dropped or example_sizes(tensor.stride()) == wanted:
            continue
        order = sorted(range(len(wanted)), key=wanted.__getitem__, reverse=True)
        if not is_dense_in(tensor, order):
            build = Builder(half.graph.output_node(), origin=node)
            dense = build.contiguous_copy(build.permute(node, order))
            results[index] = build.permute(dense, inverse_order(order))
    half.graph.output_node().args = (tuple(results),)
    half.recompile()
    _torch.inductor.keep_output_strides(half, list(range(first, len(results))))
