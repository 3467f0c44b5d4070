"""The strategy of dropping saved values, which backward then recomputes from those that stay."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

from torch.fx import Graph, GraphModule, Node, map_arg

from .. import _torch, config
from ..graph.builder import Builder
from ..graph.joint import outputs_at, user_outputs
from ..graph.meta import KEEP_STRIDES, WORK
from ..graph.nodes import attribute, inputs_of, is_collective, maker_of, outputs, reachable
from ..graph.storage import view_root
from ..graph.values import bytes_of, is_symbolic, sizes_among, tensors_in, value_of
from ..liveness.estimate import estimate_forward
from ..liveness.lifetimes import Profile
from ..liveness.segment_chain import Option, Rerun
from ..ops.costs import Growth, time_of, work
from ..ops.recompute import draws, is_recomputable, packed_form_of, random_state_of, recomputed_from
from ..ops.registry import DRAWN_FROM_STATE
from ..plan import SegmentPlan
from ..planning.frontier import Anchors, later_plans
from ..planning.split_graph import SplitGraph
from ..planning.strategies import Strategies, Strategy
from .pack import unpack
from .tags import private_copy


class Recompute(Strategy):
    def offers(self, graph: SplitGraph, last: SegmentPlan) -> Iterator[tuple[str, SegmentPlan]]:
        _note_random_states(graph.forward.graph)
        graph.reindex()
        plans = later_plans(graph, _save_anchors(graph))
        for plan in plans:
            yield "recomputed whole" if plan is plans[-1] else "recomputed in part", plan

    def forward(self, half: GraphModule, graph: SplitGraph, plan: SegmentPlan) -> GraphModule:
        """It returns the ticket in the place of what is dropped."""
        results, first, dropped = outputs(half.graph), graph.num_outputs, graph.dropped_by(plan)
        kept = (results[first] if i - first in dropped else n for i, n in enumerate(results))
        half.graph.output_node().args = (tuple(kept),)
        half.graph.eliminate_dead_code(lambda node: node.is_impure() or is_collective(node))
        half.recompile()
        return half

    def backward(self, half: GraphModule, graph: SplitGraph, plan: SegmentPlan) -> GraphModule:
        """It takes the same inputs, and recomputes each value just before it is needed."""
        build = _Recomputer(graph, inputs_of(graph.backward.graph), graph.dropped_by(plan))
        copies = dict(build.inputs)

        def copy_of(node: Node) -> Node:
            is_kept = node in copies and copies[node] not in build.emptied
            return copies[node] if is_kept or node not in graph.twins else build(graph.twins[node])

        for node in graph.backward.graph.nodes:
            if node.op != "placeholder" and node not in graph.twins:
                copies[node] = build.graph.node_copy(node, copy_of)
        return build.module()


def rerun_of(graph: SplitGraph, last: Option, strategies: Strategies) -> Rerun | None:
    """What lets the next segment drop its input."""
    results = user_outputs(graph.forward.graph).items()
    wanted = {index: node for index, node in results if node in graph.rerun_outputs}
    if not wanted:
        return None
    build = _Recomputer(graph, [graph.received[i] for i in range(len(graph.saved))], last.dropped)
    build.graph.output(tuple(map(build, wanted.values())))
    slots = []
    for slot, node in enumerate(build.inputs.values()):
        if node.users or is_symbolic(node):
            slots.append(slot)
        else:
            build.graph.erase_node(node)
    time, growth = time_of(rerun := build.module()), Growth(rerun)
    for name in last.plan.strategies:
        rerun = strategies[name].rerun(rerun, graph)
    live = estimate_forward(rerun.graph, fuses=graph.is_compiled)
    return Rerun(rerun, slots, list(wanted), Profile(live.forward_lives), time, growth)


def _save_anchors(graph: SplitGraph) -> list[Node]:
    choice, forward, droppable = Anchors(graph), graph.forward.graph, graph.droppable()
    anchors = choice.choose(graph.needed()) if droppable else []
    anchors = droppable if anchors is None else anchors
    saved = set(map(view_root, graph.saved))
    passed_on = outputs_at(forward, graph.boundary.trained_outputs)
    wanted = [node for node in passed_on if view_root(node) not in saved]
    more = choice.choose(wanted, anchors) if wanted else None
    added = sum(map(bytes_of, {*(more or ())} - {*anchors} - choice.always_held))
    if more is not None and added <= config.MOST_KEPT_FOR_OUTPUTS * sum(map(bytes_of, wanted)):
        anchors, graph.rerun_outputs = [*anchors, *more], wanted
    # The symbols tell the sizes of whatever is recomputed.
    symbols = sizes_among(inputs_of(forward))
    new = [node for node in dict.fromkeys([*symbols, *anchors]) if node not in graph.offered]
    new = [private_copy(n, next(iter(n.users))) if choice.needs_copy(n) else n for n in new]
    for node in (*choice.own, *(node for node in new if node.op == "placeholder")):
        node.meta[KEEP_STRIDES] = True  # Or Inductor might save a copy in another layout.
    graph.save_too(new)
    return anchors


def _note_random_states(graph: Graph) -> None:
    """Have each dropout that draws from the generator return the generator's state too."""
    for node in list(graph.nodes):
        if not (draws(node) and node in DRAWN_FROM_STATE):
            continue
        tensor = tensors_in([node])[0]
        with tensor.fake_mode:  # type: ignore[attr-defined]
            state = _torch.state.random_state(tensor.device)
        with graph.inserting_before(node):
            args = (node.target, *node.args)
            both = graph.call_function(_torch.run_and_save_rng_state, args, dict(node.kwargs))
            parts = [graph.call_function(operator.getitem, (both, index)) for index in (0, 1)]
        both.meta = node.meta | {"val": (state, value_of(node)), WORK: work(node)}
        for part, value in zip(parts, value_of(both), strict=True):
            part.meta = node.meta | {"val": value}
        node.replace_all_uses_with(parts[1])
        graph.erase_node(node)


class _Recomputer:
    """Builds a graph of the operators of forward that lead from what is kept to a value."""

    def __init__(self, source: SplitGraph, inputs: Iterable[Node], dropped: Iterable[int]) -> None:
        self.graph, self._source = Graph(), source
        self.inputs = {node: self.graph.node_copy(node) for node in inputs}
        self.emptied = {self.inputs[source.received[slot]] for slot in dropped}
        for node in self.emptied:
            with value_of(node).fake_mode:
                node.meta = {"val": value_of(node).new_empty(0)}
        given = {node: self.inputs[source.received[i]] for node, i in source.offered.items()}
        self._made = {node: copy for node, copy in given.items() if copy not in self.emptied}

    def __call__(self, wanted: Node) -> Node:
        found = reachable([wanted], lambda n: () if n in self._made else recomputed_from(n))
        for node in sorted(node for node in found if node not in self._made):
            self._made[node] = self._recomputed(node)
        return self._made[wanted]

    def module(self) -> GraphModule:
        attributes: dict[str, Any] = {}
        for half in (self._source.forward, self._source.backward):
            names = (str(node.target) for node in half.graph.find_nodes(op="get_attr"))
            attributes |= {name: attribute(half, name) for name in names}
        # Inductor changes nested graphs as it compiles them.
        copy = _torch.graphs.copy_graph_module
        owned = {k: copy(v) if isinstance(v, GraphModule) else v for k, v in attributes.items()}
        module = _torch.LazyGraphModule(owned, self.graph)
        module.meta = dict(self._source.backward.meta)
        return module

    def _recomputed(self, node: Node) -> Node:
        assert is_recomputable(node), f"{node} is neither saved nor recomputable"
        if (packed := packed_form_of(node)) is not None:
            end = self.graph.output(())
            build = Builder(end, origin=node)
            size = build.lengths(value_of(node).shape)
            unpacked = unpack(build, size, self._made[packed], node)
            self.graph.erase_node(end)
            return unpacked
        if (state := random_state_of(node)) is None:
            return self.graph.node_copy(node, self._made.__getitem__)
        drawn = maker_of(node)
        args, kwargs = map_arg(((state, *drawn.args), drawn.kwargs), self._made.__getitem__)
        again = self.graph.call_function(_torch.run_with_rng_state, args, kwargs)
        again.meta = drawn.meta | {"val": value_of(node)}
        return again
