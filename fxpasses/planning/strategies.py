"""What a strategy is, and the pricing of the plans that strategies offer for a segment."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from torch.fx import GraphModule, Node

from .. import _torch, config
from ..graph.builder import Builder
from ..graph.joint import user_outputs
from ..graph.nodes import aten, input_index, inputs_of, outputs
from ..graph.segments import Boundary
from ..graph.storage import view_root
from ..graph.values import bytes_of, device_of, tensor_nodes, tensor_of
from ..liveness.estimate import Estimate, estimate
from ..liveness.graph_pair import pair_of
from ..liveness.lifetimes import Lifetime, Profile
from ..liveness.segment_chain import Option, SegmentOptions
from ..ops.costs import Growth, time_of
from ..plan import SegmentPlan
from .split_graph import SplitGraph


class Strategy:
    """A way to trade time for memory. To add one, subclass this and list it in `STRATEGIES`."""

    def goes_on_from(
        self, graph: SplitGraph, plans: Sequence[SegmentPlan]
    ) -> Sequence[SegmentPlan]:
        """Which of the plans so far get offers, which then come right after them."""
        return plans[-1:]

    def offers(self, graph: SplitGraph, last: SegmentPlan) -> Iterable[tuple[str, SegmentPlan]]:
        """Plans that go on from that one, each with a label. Forward may save more."""
        raise NotImplementedError

    def forward(self, half: GraphModule, graph: SplitGraph, plan: SegmentPlan) -> GraphModule:
        """`half` is what earlier strategies have made, and is this one's to change."""
        return half

    def backward(self, half: GraphModule, graph: SplitGraph, plan: SegmentPlan) -> GraphModule:
        return half

    def rerun(self, half: GraphModule, graph: SplitGraph) -> GraphModule:
        """For the graph that recomputes the segment's outputs from what its last plan keeps."""
        return half

    def time(self, so_far: int, before: GraphModule, after: GraphModule) -> int:
        """The segment's, once this has rewritten its backward."""
        return so_far + time_of(after) - time_of(before)

    def pays(self, option: Option, last: Option) -> bool:
        return True


Strategies = Mapping[str, Strategy]


def forward_for(plan: SegmentPlan, graph: SplitGraph, strategies: Strategies) -> GraphModule:
    half = _torch.graphs.copy_graph_module(graph.forward)
    for name in plan.strategies:
        half = strategies[name].forward(half, graph, plan)
    return half


def backward_for(
    plan: SegmentPlan, graph: SplitGraph, strategies: Strategies
) -> tuple[GraphModule, int]:
    """With the time of the whole segment."""
    half = _torch.graphs.copy_graph_module(graph.backward)
    time = time_of(graph.forward) + time_of(half)
    for strategy in map(strategies.__getitem__, plan.strategies):
        before, half = half, strategy.backward(half, graph, plan)
        time = strategy.time(time, before, half)
    return half, time


def options_of(graph: SplitGraph, strategies: Strategies) -> SegmentOptions:
    """The segment as it stands, and then each strategy's offers."""
    offers = [Option()]
    for name, strategy in strategies.items():
        bases, earlier, offers = strategy.goes_on_from(graph, [n.plan for n in offers]), offers, []
        for last in earlier:
            offers.append(last)
            for label, plan in strategy.offers(graph, last.plan) if last.plan in bases else ():
                applied = replace(plan, strategies=(*last.plan.strategies, name))
                offers.append(Option(applied, (*last.labels, label)))
    _save_ticket(graph)
    first = _estimate(graph, graph.forward, graph.backward)
    roots = [view_root(node) for node in graph.saved]
    found = SegmentOptions(Profile(first.forward_lives), [], graph.names, [n.name for n in roots])
    found.forward_time, found.forward_growth = time_of(graph.forward), Growth(graph.forward)
    found.frees_tangents = _frees_tangents(graph)
    found.offloadable = frozenset(offloadable := _offloadable(graph))
    for offer in offers:
        told, names = len(graph.remarks), offer.plan.strategies
        option = _priced(offer, graph, strategies, max(first.forward))
        kept = dict.fromkeys(n for slot, n in offloadable.items() if slot not in option.dropped)
        option.offloadable = Profile([Lifetime(n, bytes_of(n), range(1), "saved") for n in kept])
        if names and option.dropped == found.frontier[-1].dropped:
            option.growth = found.frontier[-1].growth  # A loop hides its operators' sizes.
        if not names or strategies[names[-1]].pays(option, found.frontier[-1]):
            found.frontier.append(option)
        else:
            del graph.remarks[told:]
    for slot, (node, root) in enumerate(zip(graph.saved, roots, strict=True)):
        if root.op == "placeholder" and (index := input_index(root)) is not None:
            may_drop = node is root and root not in graph.ties and slot not in graph.as_in_forward
            found.saved_inputs.setdefault(index, []).append(slot)
            found.fixed |= set() if may_drop else {slot}
    results = user_outputs(graph.forward.graph).items()
    found.saved_outputs = [index for index, node in results if view_root(node) in roots]
    return found


def _offloadable(graph: SplitGraph) -> dict[int, Node]:
    """By slot, the storages on the device that nothing holds but what forward saves."""
    device = device_of(graph.forward.graph.nodes)
    return {
        slot: view_root(node)
        for slot, node in enumerate(graph.saved)
        if (tensor := tensor_of(node)) is not None and tensor.device == device and bytes_of(node)
        if view_root(node).op == "call_function" and not graph.is_callers(node)
    }


def _frees_tangents(graph: SplitGraph) -> bool:
    """Whether they all come from later segments, and autograd holds them no longer than it must."""
    are_own = {*user_outputs(graph.forward.graph)} <= {*graph.boundary.own_outputs}
    return _torch.tracing.HANDS_OVER_TANGENTS and are_own and not graph.mutated


def _save_ticket(graph: SplitGraph) -> None:
    """An empty tensor in the first slot, on which a step tells backward which option it took."""
    inputs = inputs_of(graph.forward.graph)
    build = Builder(inputs[-1].next, origin=tensor_nodes(inputs)[0])
    graph.save_too([build.call(aten.empty.memory_format, [0], device=device_of([build.origin]))])


def _priced(offer: Option, graph: SplitGraph, strategies: Strategies, whole_peak: int) -> Option:
    backward, time = backward_for(offer.plan, graph, strategies)
    live = _estimate(graph, forward_for(offer.plan, graph, strategies), backward)
    # Forward makes the peak only where it needs more than backward.
    is_lower = max(live.forward) < (1 - config.LEAST_GAIN_OF_A_VARIANT) * whole_peak
    is_lean = is_lower and whole_peak > max(live.backward)
    return replace(
        offer,
        dropped=graph.dropped_by(offer.plan),
        growth=Growth(graph.forward, backward),
        held=Profile(live.saved),
        backward=Profile(live.backward_lives),
        time=time,
        lean_forward=Profile(live.forward_lives) if is_lean else None,
    )


def _estimate(graph: SplitGraph, forward: GraphModule, backward: GraphModule) -> Estimate:
    """The segment alone. `StepModel` counts what passes between segments."""
    fuses, received = graph.is_compiled, inputs_of(backward.graph)
    pair = pair_of(forward, backward, graph.num_outputs, Boundary(), is_for_inductor=fuses)
    saved = enumerate(outputs(forward.graph)[graph.num_outputs :])
    handed = {received[graph.positions[i]]: n for i, n in saved if tensor_of(n) is not None}
    pair.passed_on = pair.outputs if _frees_tangents(graph) else ()
    return estimate(replace(pair, saved=handed, caller_holds_outputs=False, fuses=fuses))
