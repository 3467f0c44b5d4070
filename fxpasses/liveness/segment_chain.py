"""One of Dynamo's graphs as a stretch of a step: its segments' options, and what joins them."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.fx import Graph, GraphModule, Node

from ..graph.nodes import inputs_of, outputs
from ..graph.segments import Segment
from ..graph.storage import storages_of
from ..graph.values import (
    bytes_of,
    device_of,
    example_sizes,
    requires_grad,
    tensor_nodes,
    tensor_of,
    value_of,
)
from ..ops.costs import Growth
from ..plan import Choice, Cost, SegmentCosts, SegmentPlan
from .lifetimes import END, Profile, allocated
from .symbols import Sizes, Symbols


@dataclass
class Option:
    """Saved values go by their slots: their places among all that forward hands to backward."""

    plan: SegmentPlan = field(default_factory=SegmentPlan)
    labels: tuple[str, ...] = ()  # What each of the plan's strategies does, for the report.
    dropped: frozenset[int] = frozenset()
    held: Profile = field(default_factory=Profile)
    backward: Profile = field(default_factory=Profile)
    time: int = 0  # Of forward and backward.
    growth: Growth = field(default_factory=Growth)
    offloadable: Profile = field(default_factory=Profile)  # What it alone keeps, inputs apart.
    # Of a forward that does not return the dropped ones, if that one is worth compiling.
    lean_forward: Profile | None = None


@dataclass
class Rerun:
    """A graph that recomputes some of the segment's outputs, from what every option keeps."""

    graph_module: GraphModule
    slots: Sequence[int]  # Of its inputs.
    outputs: Sequence[int]  # Their indices among the traced graph's.
    profile: Profile
    time: int
    growth: Growth


@dataclass
class SegmentOptions:
    """Each keeps a part of what the one before keeps, so it can still be taken after forward.

    The first is how the segment runs with no budget. The default is a graph that computes nothing.
    """

    forward: Profile = field(default_factory=Profile)
    frontier: list[Option] = field(default_factory=lambda: [Option()])
    # By slot, the node's name and its storage's. With none, there is no backward.
    names: Sequence[str] = ()
    storages: Sequence[str] = ()
    # By their indices among the traced graph's: the inputs with their slots, and the outputs.
    saved_inputs: dict[int, list[int]] = field(default_factory=dict)
    saved_outputs: Collection[int] = ()
    rerun: Rerun | None = None
    # The slots of inputs that must not be recomputed, such as views, and of what only it holds.
    fixed: frozenset[int] = frozenset()
    offloadable: frozenset[int] = frozenset()
    frees_tangents: bool = False  # Whether backward does, each after its last use.
    forward_time: int = 0
    forward_growth: Growth = field(default_factory=Growth)

    # Compiles an option, and the rerun too if asked. Returns whether any profile has changed.
    prepare: Callable[[int, bool], bool] | None = None

    def profiles(self) -> list[Profile]:
        found = [self.forward, self.rerun.profile if self.rerun else None]
        found += [half for each in self.frontier for half in (each.backward, each.lean_forward)]
        return [profile for profile in found if profile is not None]

    def costs(self) -> SegmentCosts:
        costs = []
        for option in self.frontier:
            held = option.held.peak()
            forward = min(half.bound(held) for half in (self.forward, option.lean_forward) if half)
            time = option.growth.scaled(option.time)
            costs.append(Cost(held, forward, option.backward.bound(held), time))
        pairs = zip(self.frontier, costs, strict=True)
        return SegmentCosts(
            tuple(costs),
            forward_time=self.forward_growth.scaled(self.forward_time),
            offloadable=tuple(min(cost.held, each.offloadable.peak()) for each, cost in pairs),
        )


class Port(NamedTuple):
    """A value that enters or leaves a segment. Segments go by their places in the chain."""

    node: Node
    maker: int  # It is -1 for an input of the whole graph.
    saver: int  # The first that saves it, or `END`.
    reader: int  # The last that reads it.
    trains: bool = True
    first_reader: int = 0


class Sized(NamedTuple):
    """A chain at the sizes of one call."""

    costs: tuple[SegmentCosts, ...]
    whole_forward: list[int]  # Each segment's peak if its forward returns all that can be saved.
    nbytes: dict[Node, int]  # Of each port.


class SegmentChain:
    def __init__(
        self, graph: Graph, segments: Sequence[Segment], options: Sequence[SegmentOptions]
    ) -> None:
        self.segments, self.options = segments, options
        self._readers: dict[Node, list[int]] = defaultdict(list)
        self._savers: dict[Node, list[int]] = defaultdict(list)
        for i, (segment, own) in enumerate(zip(segments, options, strict=True)):
            for node in segment.inputs:
                self._readers[node].append(i)
            saved = [segment.inputs[k] for k in own.saved_inputs if k < len(segment.inputs)]
            for node in (*saved, *(segment.outputs[k][0] for k in own.saved_outputs)):
                self._savers[node].append(i)
        self.made = {n: self._port(n, i) for i, s in enumerate(segments) for n, *_ in s.outputs}
        inputs, results = inputs_of(graph), outputs(graph)
        given = {n: self._port(n, -1) for n in tensor_nodes(inputs) if self._readers[n]}
        # These two go by their indices.
        self.inputs = {i: given[node] for i, node in enumerate(inputs) if node in given}
        returned = self.made.keys() & tensor_nodes(results)
        self.outputs = {i: self.made[node] for i, node in enumerate(results) if node in returned}
        # For each segment, from an output of the one before to its slots among what is saved.
        self.droppable = [self._droppable(i) for i in range(len(segments))]
        droppable = (node for i in range(len(segments)) for node in self.droppable_nodes(i))
        self.counted_elsewhere = {*returned, *droppable}
        # For each segment, the inputs from earlier ones that leave the device if it lets them go.
        self.offloadable: list[list[Node]] = [[] for _ in segments]
        shared = Counter(each for node in (*self.made, *given) for each in storages_of([node]))
        for node, port in self.made.items():
            if node not in returned and self.is_saved_once(port) and port.saver > port.maker:
                is_alone = all(shared[each] == 1 for each in storages_of([node]))
                self.offloadable[port.saver] += [node] if is_alone and _is_whole(node) else []
        self.device, self.symbols = device_of(given), Symbols(inputs, segments)
        self.sized = functools.lru_cache(maxsize=1024)(self._sized)

    def prepare(self, choices: Sequence[Choice]) -> bool:
        """Compile the variants that these need. Returns whether the figures have changed."""
        reruns = [choice.drops_input for choice in choices[1:]] + [False]
        needs = zip(self.options, choices, reruns, strict=True)
        # Not `any`, which would stop at the first.
        changes = sum(
            own.prepare(choice.option, again) for own, choice, again in needs if own.prepare
        )
        if changes:
            self.sized.cache_clear()
        return bool(changes)

    def droppable_nodes(self, index: int) -> list[Node]:
        return [self.segments[index - 1].outputs[k][0] for k in self.droppable[index]]

    def is_saved_once(self, port: Port) -> bool:
        """Whether the last segment that reads it is the only one that saves it."""
        return self._savers[port.node] == [port.reader] and tensor_of(port.node) is not None

    def slots_of(self, index: int, node: Node) -> Sequence[int]:
        """Where a segment saves one of its inputs, and views of that."""
        return self.options[index].saved_inputs[self.segments[index].inputs.index(node)]

    def _port(self, node: Node, maker: int) -> Port:
        saver, reader = min(self._savers[node], default=END), max([maker, *self._readers[node]])
        return Port(
            node, maker, saver, reader, requires_grad(node), min(self._readers[node], default=0)
        )

    def _droppable(self, index: int) -> dict[int, Sequence[int]]:
        rerun = self.options[index - 1].rerun if index else None
        found: dict[int, Sequence[int]] = {}
        for output in rerun.outputs if rerun else ():
            node = self.segments[index - 1].outputs[output][0]
            if self._readers[node] == self._savers[node] == [index]:
                slots = self.slots_of(index, node)
                found |= {output: slots} if self.options[index].fixed.isdisjoint(slots) else {}
        return found

    def _sized(self, sizes: Sizes) -> Sized:
        with self.symbols.assuming(sizes):
            ports = [*self.made, *(port.node for port in self.inputs.values())]
            nbytes = {node: allocated(bytes_of(node), device_of([node])) for node in ports}
            distinct = {id(own): own for own in self.options}
            costs = {key: own.costs() for key, own in distinct.items()}
            bound = functools.cache(Profile.bound)
            found = [costs[id(own)] for own in self.options]
            for i, segment in enumerate(self.segments):
                size = sum(nbytes[node] for node in self.droppable_nodes(i))
                if size and (rerun := self.options[i - 1].rerun):
                    # The segment's incoming gradients wait meanwhile.
                    waiting = sum(nbytes[n] for n, *_ in segment.outputs if self.made[n].trains)
                    cost = Cost(
                        0, 0, bound(rerun.profile) + waiting, rerun.growth.scaled(rerun.time)
                    )
                    found[i] = found[i]._replace(input_bytes=size, input_cost=cost)
            return Sized(tuple(found), [bound(own.forward) for own in self.options], nbytes)


def _is_whole(node: Node) -> bool:
    """Whether it fills its storage, all of which would be copied."""
    (stored,) = example_sizes([value_of(node).untyped_storage().nbytes()])
    return stored <= bytes_of(node)
