"""Taking one of Dynamo's graphs through Inductor's front end, with the stages hooked in."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import GraphModule

from .. import _torch, config
from ..config import Policy
from ..errors import FxPassesError
from ..graph.describe import running_at
from ..graph.frames import is_inside_a_modules_loop
from ..graph.nodes import inputs_of, outputs
from ..graph.segments import Boundary, steps_of, uncut
from ..graph.strides import is_forbidden
from ..graph.values import device_of, requires_grad, tensor_of, tensors_in
from ..liveness.calls import Call
from ..liveness.segment_chain import SegmentChain, SegmentOptions
from ..liveness.step_model import StepModel
from ..ops.effects import written_inputs
from ..passes import with_required_passes
from ..passes.infra import Context, Observer, Pipeline
from ..passes.infra.context import Compiler
from ..planning.budget import Budget
from ..planning.solver import lowest
from ..runtime.budget import WithinBudget
from ..runtime.offload.pool import PinnedPool, check_can_offload, pool_for
from ..runtime.second_derivatives import refusing_second_derivatives
from ..runtime.tiles import in_tiles
from ..runtime.tiles.products import grouped_mm
from ..scoped import setting
from ..segmentation.split import split
from .codegen import CodeGenerator, HalfCompiler
from .metadata_cache import MetadataCache
from .options import own_partitioner
from .segments import Compiled, distinct, linked
from .stages import Stages
from .stored_variants import key_of_options, skipped_stages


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
    # A report of a budget's plans is made from graphs, which no cache keeps.
    is_recorded: bool = True
    host_budget: Budget | None = None

    def run(self, graph_module: GraphModule, observer: Observer) -> Callable[..., Any]:
        """What is to run in place of Dynamo's graph, which this changes."""
        traced = Context("traced", self.compiler, policy=self._policy, settings=self.settings)
        if self.budget is not None and _is_a_block(graph_module):
            traced.boundary = Boundary(held_again=1)
        traced.least_peak = self._least_peak
        has_gradients = any(map(requires_grad, steps_of(graph_module.graph)))
        pool = self._pool(graph_module, has_gradients)
        in_tiles(), grouped_mm()  # Cached code may call them, and then no joint pass has run.
        try:
            graph_module = with_required_passes(self.pipeline).run(graph_module, traced, observer)
        except _RaisedByTracing as carrier:
            raise carrier.args[0] from None
        revised = replace(self, settings=traced.settings, boundary=traced.boundary)
        # Compiling changes the graph, so this comes first.
        written = [] if self.budget is None else written_inputs(graph_module.graph)
        compiled, make_chain = revised._with_cuts(graph_module, traced.cuts, observer)
        if self.budget is not None:
            chain, is_last = make_chain(), _torch.dynamo.graph_break_stack(graph_module) is None
            listener = observer.listener_for(chain)
            compiled = WithinBudget(compiled, chain, self.budget, listener, is_last, written, pool)
        for wrap in reversed(traced.wrappers):
            compiled = wrap(compiled)
        return refusing_second_derivatives(compiled) if has_gradients else compiled

    def cache_key(self, graph_module: GraphModule) -> str | None:
        """What AOTAutograd's own key leaves out. None if the result must not be cached."""
        partitioner = own_partitioner(self.settings)
        keys = [self.pipeline.cache_key(), "" if partitioner is None else partitioner.uuid()]
        if self._policy.trades_time:
            keys.append(None if self.is_recorded else key_of_options(graph_module, self.inputs))
        is_cached = self.generates_code and None not in keys
        return repr((*keys, self._parameters(), self.boundary)) if is_cached else None

    @property
    def _policy(self) -> Policy:
        return config.WITHOUT_BUDGET if self.budget is None else config.WITH_BUDGET

    def _pool(self, graph_module: GraphModule, has_gradients: bool) -> PinnedPool | None:
        """It is made before the compile, when no other rank has pinned anything yet."""
        if self.host_budget is None or not has_gradients:
            return None
        check_can_offload(device := device_of(graph_module.graph.nodes))
        return None if device.type == "meta" else pool_for(self.host_budget, device)

    def _least_peak(self, graph_module: GraphModule, cuts: Sequence[int]) -> int:
        copy = _torch.graphs.copy_graph_module(graph_module)
        without_code = replace(self, generates_code=False)
        try:
            with _torch.dynamo.compiling_part([[]], []):
                _, make_chain = without_code._with_cuts(copy, cuts, Observer())
        except Exception as error:
            raise _RaisedByTracing(error) from error
        return lowest(StepModel([Call(make_chain(), self.inputs)]).costs).peak

    def _parameters(self) -> list[int]:
        return [i for i, value in enumerate(self.inputs) if isinstance(value, torch.nn.Parameter)]

    def _with_cuts(
        self, whole: GraphModule, cuts: Sequence[int], observer: Observer
    ) -> tuple[Callable[..., Any], Callable[[], SegmentChain]]:
        if not cuts:
            graph = _torch.graphs.copy_graph_module(whole).graph  # Compiling changes it.
            function, _, options = self._compile(whole, observer)
            return function, functools.partial(SegmentChain, graph, [uncut(graph)], [options])
        draws_eagerly = _torch.inductor.setting(self.settings, "fallback_random")
        shares_seeds = self.compiler == "inductor" and not draws_eagerly
        segments, compiled = split(whole, cuts), dict[int, Compiled]()
        for group, part, inputs, boundary in distinct(whole, self.inputs, segments, shares_seeds):
            floats = ([segment.floats for segment in each] for each in (group, segments))
            with _torch.dynamo.compiling_part(*floats):
                own = replace(self, inputs=inputs, boundary=boundary)
                result = own._counting_seeds(part, observer.for_segments(group))
            compiled |= dict.fromkeys(map(id, group), result)
        observer.was_chained(segments)
        parts = [compiled[id(segment)] for segment in segments]
        chain = functools.partial(SegmentChain, whole.graph, segments, [n.options for n in parts])
        return linked(whole, segments, parts, shares_seeds), chain

    def _counting_seeds(self, part: GraphModule, observer: Observer) -> Compiled:
        """On a hit in AOTAutograd's cache no pass tells how many it reads."""
        key = None if self._policy.trades_time else self.cache_key(part)  # Options bring their own.
        if key is None or self.boundary.seeds is None:
            return self._compile(part, observer)
        stored = MetadataCache(part, self.settings, key, "seeds")
        original = _torch.graphs.copy_graph_module(part)
        compiled = self._compile(part, observer)
        count = stored.load(int) if compiled.seeds_read is None else compiled.seeds_read
        if count is None:
            count = replace(self, generates_code=False)._compile(original, Observer()).seeds_read
        stored.store(str(count or 0))
        return compiled._replace(seeds_read=count)

    def _compile(self, graph_module: GraphModule, observer: Observer) -> Compiled:
        facts = Context(compiler=self.compiler, policy=self._policy, boundary=self.boundary)
        facts.graph_break = running_at(_torch.dynamo.graph_break_stack(graph_module) or ())
        facts.promised_outputs = [tensor_of(node) for node in outputs(graph_module.graph)]
        facts.parameters = self._parameters()
        stages = Stages(self.pipeline, facts, observer, own_partitioner(self.settings))
        is_eager = self.compiler == "eager"
        compile_half = HalfCompiler(stages, CodeGenerator(self.generates_code, is_eager))
        # Only generated code can replay Inductor's random numbers from a seed.
        patches = {**self.settings, "fallback_random": True} if is_eager else dict(self.settings)
        with _torch.inductor_config.patch(patches):
            decompositions = self.pipeline.decompositions(_torch.inductor_decompositions())
        key = self.cache_key(graph_module)
        partitioner_type = _torch.partitioner.partitioner_type()
        patches["custom_partitioner_fn"] = partitioner_type(stages.partition, key)
        # The cache of generated code is keyed on the rewritten graphs, so it is never stale.
        uncached = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
        aot_patches = uncached if key is None else {}
        if self._policy.trades_time:
            aot_patches["force_non_lazy_backward_lowering"] = True
            aot_patches["bundled_autograd_cache"] = key is not None
            # All variants of forward have to lay out what they save alike.
            patches["comprehensive_padding"] = False
        if any(tensor.is_meta for tensor in tensors_in(graph_module.graph.nodes)):
            patches["joint_graph_constant_folding"] = False  # It needs values.
        if any(map(is_forbidden, graph_module.graph.nodes)):
            # Folding constants, and replaying views after the graph, both take a copy for a view.
            patches["joint_graph_constant_folding"] = False
            aot_patches["view_replay_for_aliased_outputs"] = False
        with _torch.functorch_config.patch(aot_patches), setting(skipped_stages, stages):
            hooks = {"inner_compile": compile_half.__call__, "decompositions": decompositions}
            function = _torch.compile_fx(graph_module, self.inputs, config_patches=patches, **hooks)
        return Compiled(function, stages.seeds_read, stages.options or SegmentOptions())


def _is_a_block(graph_module: GraphModule) -> bool:
    """Whether eager code calls it for one layer after another, as it does after a graph break."""
    is_short = len(steps_of(graph_module.graph)) <= config.MOST_STEPS_OF_A_BLOCK
    return is_short and is_inside_a_modules_loop()


@contextlib.contextmanager
def for_any_length(graph_module: GraphModule) -> Iterator[None]:
    """Around a compile whose example may be far shorter than the batches that follow."""
    sizes = (size for tensor in tensors_in(inputs_of(graph_module.graph)) for size in tensor.shape)
    with (
        _torch.sizes.growing_from(config.PLANNED_LENGTH, sizes),
        _torch.inductor.summing_any_length(),
    ):
        yield
