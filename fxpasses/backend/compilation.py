"""Taking one of Dynamo's graphs through Inductor's front end, with the stages hooked in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .. import _torch
from ..errors import FxPassesError
from ..graph.meta import KEEP_STRIDES, NO_REUSE
from ..graph.nodes import outputs, tensor_of, value_of
from ..graph.segments import Boundary, Segment, split, steps_of, uncut
from ..graph.source import running_at
from ..graph.storage import tensors_in
from ..graph.views import is_forbidden
from ..memory.agenda import Agenda, Call
from ..memory.budget import Budget
from ..memory.course import Course
from ..memory.levels import EMPTY, Menu
from ..memory.schedule import lowest
from ..passes import with_required_passes
from ..pipeline import Compiler, Observer, Pipeline, TracedContext
from ..runtime.chunks import in_chunks
from ..runtime.second_derivatives import refusing_second_derivatives
from ..runtime.within_budget import WithinBudget
from .forms import LazyForms
from .garbage_collection import collecting_rarely
from .options import own_partitioner
from .rehearsal import rehearsed
from .segments import Compiled, compile_chain
from .sidecar import Sidecar
from .stages import Stages


class _RaisedByTracing(FxPassesError):
    """Carries an error past the pipeline, which would blame a pass. Dynamo restarts on some."""


@dataclass
class Compilation:
    pipeline: Pipeline
    compiler: Compiler
    settings: Mapping[str, Any]  # Inductor's config.
    inputs: Sequence[Any]
    generates_code: bool  # Without it the graphs run their own operators.
    budget: Budget | None = None
    boundary: Boundary = field(default_factory=Boundary)

    def run(
        self, graph_module: GraphModule, observer: Observer | None = None
    ) -> Callable[..., Any]:
        """What is to run in place of Dynamo's graph, which this changes."""
        observer = observer or Observer()
        traced = TracedContext(self.compiler, settings=self.settings)
        traced.least_peak = None if self.budget is None else self._least_peak
        has_gradients = any(
            tensor.requires_grad for tensor in tensors_in(steps_of(graph_module.graph))
        )
        in_chunks()  # Code from Inductor's cache may call it, and then no joint pass has run.
        try:
            graph_module = with_required_passes(self.pipeline).run(graph_module, traced, observer)
        except _RaisedByTracing as carrier:
            raise carrier.args[0] from None
        revised = replace(self, settings=traced.settings)
        compiled, course = revised._with_cuts(graph_module, traced.cuts, observer)
        if course is not None and self.budget is not None:
            breaks = _torch.dynamo.ends_in_graph_break(graph_module)
            compiled = WithinBudget(compiled, course, self.budget, observer.was_planned, breaks)
            observer.has_course(course)
        for wrap in reversed(traced.wrappers):
            compiled = wrap(compiled)
        return refusing_second_derivatives(compiled) if has_gradients else compiled

    def cache_key(self) -> str | None:
        """What AOTAutograd's own key leaves out. None if the result must not be cached."""
        partitioner = own_partitioner(self.settings)
        keys = self.pipeline.cache_key(), "" if partitioner is None else partitioner.uuid()
        # A budget is planned from the graphs, which that cache does not keep.
        is_cached = self.generates_code and None not in keys and self.budget is None
        return repr((*keys, self._parameters(), self.boundary)) if is_cached else None

    def _with_cuts(
        self, graph_module: GraphModule, cuts: Sequence[int], observer: Observer
    ) -> tuple[Callable[..., Any], Course | None]:
        """Only a budget needs a course."""
        if cuts:
            segments = split(graph_module, cuts)
            compiled, menus = self._compile_segments(graph_module, segments, observer)
        else:
            # Compiling changes the graph, and a budget reads it afterwards.
            whole = _torch.graphs.copy_graph_module(graph_module) if self.budget else graph_module
            stages = self._stages(graph_module, observer)
            compiled = self._compile(graph_module, stages)
            graph_module, segments, menus = whole, [uncut(whole.graph)], [stages.menu]
        if self.budget is None:
            return compiled, None
        return compiled, Course(graph_module, segments, [menu or EMPTY for menu in menus])

    def _least_peak(self, graph_module: GraphModule, cuts: Sequence[int]) -> int:
        copy, dry_run = _torch.graphs.copy_graph_module(graph_module), self._without_code()
        try:
            with _torch.dynamo.compiling_part([[]], []):
                _, course = dry_run._with_cuts(copy, cuts, Observer())
        except Exception as error:
            raise _RaisedByTracing(error) from error
        assert course is not None
        return lowest(Agenda([Call(course, self.inputs)]).stops).peak

    def _without_code(self) -> "Compilation":
        return replace(self, generates_code=False)

    def _parameters(self) -> list[int]:
        return [i for i, value in enumerate(self.inputs) if isinstance(value, torch.nn.Parameter)]

    def _stages(self, graph_module: GraphModule, observer: Observer) -> Stages:
        return Stages(
            *(self.pipeline, self.compiler, observer, own_partitioner(self.settings)),
            parameters=self._parameters(),
            graph_break=running_at(_torch.dynamo.graph_break_stack(graph_module)),
            promised_outputs=[tensor_of(node) for node in outputs(graph_module.graph)],
            boundary=self.boundary,
            has_budget=self.budget is not None,
        )

    def _compile_segments(
        self, whole: GraphModule, segments: Sequence[Segment], observer: Observer
    ) -> tuple[Callable[..., Any], list[Menu | None]]:
        def compile_segment(
            part: GraphModule, inputs: Sequence[Any], boundary: Boundary, watcher: Observer
        ) -> Compiled:
            return replace(self, inputs=inputs, boundary=boundary)._counting_seeds(part, watcher)

        draws_eagerly = self.settings.get("fallback_random", _torch.inductor_config.fallback_random)
        shares_seeds = self.compiler == "inductor" and not draws_eagerly
        return compile_chain(
            whole, self.inputs, segments, compile_segment, observer, shares_seeds=shares_seeds
        )

    def _counting_seeds(self, part: GraphModule, observer: Observer) -> Compiled:
        key, stages = self.cache_key(), self._stages(part, observer)
        if key is None or self.boundary.seeds is None:
            return Compiled(self._compile(part, stages), stages.seeds_read or 0, stages.menu)
        stored = Sidecar(part, self.settings, key, "seeds")
        original = _torch.graphs.copy_graph_module(part)
        compiled = self._compile(part, stages)
        count = stored.load(int) if stages.seeds_read is None else stages.seeds_read
        if count is None:
            count = self._without_code()._counting_seeds(original, Observer()).seeds_read
        stored.store(str(count))
        return Compiled(compiled, count)

    def _compile(self, graph_module: GraphModule, stages: Stages) -> Callable[..., Any]:
        def compile_half(half: GraphModule, example_inputs: Any, **options: Any) -> Any:
            if options.get("is_inference"):
                half = _for_inference(half, stages)
                examples = [value_of(node) for node in half.graph.find_nodes(op="placeholder")]
                code = generate(half, example_inputs, **options)
                if stages.menu is not None:
                    stages.menu.forward.settle(rehearsed(code, examples))
                return code
            if options.get("is_backward"):
                return (forms[0].take_backward if forms else generate)(
                    half, example_inputs, **options
                )
            _keep_marked_strides(half)
            if stages.menu is not None:
                forms.append(LazyForms(stages.menu, generate, generates_code, is_eager))
            return (forms[0].take_forward if forms else generate)(half, example_inputs, **options)

        @collecting_rarely()  # Backward is compiled later, when it first runs.
        def generate(half: GraphModule, example_inputs: Any, **options: Any) -> Any:
            if generates_code:
                # Inductor would pickle our decompositions into its cache key, fail, and not cache.
                options.pop("get_decomp_fn", None)
                frees_early = NO_REUSE in half.graph.output_node().meta
                is_backward = bool(options.get("is_backward"))
                with (
                    _torch.inductor_config.patch(
                        {"allow_buffer_reuse": False} if frees_early else {}
                    ),
                    _torch.inductor.generating(half, is_backward=is_backward),
                ):
                    return _torch.compile_fx_inner(half, example_inputs, **options)
            for own_pass in _torch.inductor.post_grad_passes() if is_eager else ():
                own_pass(half.graph)
            return _torch.inductor.as_output_code(half)

        forms: list[LazyForms] = []
        # `compile_half` outlives this call, and must not hold the example inputs.
        generates_code, is_eager = self.generates_code, self.compiler == "eager"
        # Only generated code can replay Inductor's random numbers from a seed.
        patches = {**self.settings, "fallback_random": True} if is_eager else dict(self.settings)
        with _torch.inductor_config.patch(patches):
            decompositions = self.pipeline.decompositions(_torch.inductor_decompositions())
        key = self.cache_key()
        patches["custom_partitioner_fn"] = _torch.partitioner.as_partitioner(stages.partition, key)
        # The cache of generated code is keyed on the rewritten graphs, so it is never stale.
        uncached = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
        aot_patches = uncached if key is None else {}
        if self.budget is not None:
            aot_patches["force_non_lazy_backward_lowering"] = True
            # All forms of forward have to lay out what they save alike.
            patches["comprehensive_padding"] = False
        if any(tensor.is_meta for tensor in tensors_in(graph_module.graph.nodes)):
            patches["joint_graph_constant_folding"] = False  # It needs values.
        if any(map(is_forbidden, graph_module.graph.nodes)):
            # Folding constants, and replaying views after the graph, both take a copy for a view.
            patches["joint_graph_constant_folding"] = False
            aot_patches["view_replay_for_aliased_outputs"] = False
        with _torch.functorch_config.patch(aot_patches):
            return _torch.compile_fx(
                graph_module,
                self.inputs,
                inner_compile=compile_half,
                config_patches=patches,
                decompositions=decompositions,
            )


def _for_inference(graph_module: GraphModule, stages: Stages) -> GraphModule:
    before = [tensor_of(node) for node in outputs(graph_module.graph)]
    graph_module = stages.inference(graph_module)
    for index, node in enumerate(outputs(graph_module.graph)):
        result = tensor_of(node)
        if result is not None and result is not before[index]:
            _torch.inductor.revise_output_strides(graph_module, index, result)
    return graph_module


def _keep_marked_strides(forward: GraphModule) -> None:
    results = enumerate(outputs(forward.graph))
    marked = [i for i, node in results if isinstance(node, Node) and KEEP_STRIDES in node.meta]
    _torch.inductor.keep_output_strides(forward, marked)
