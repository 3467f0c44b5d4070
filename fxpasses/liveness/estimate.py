"""The bytes that are alive at each point of one forward and its backward.

It follows Inductor from the graphs alone: what is stored (`lowering`), which loops are fused and in
which order they run (`scheduler`), and when memory is taken and freed (`allocation`).
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch.fx import Graph, Node

from .. import config
from ..graph.nodes import constants_of
from .graph_pair import GraphPair
from .inductor.allocation import allocate_for
from .inductor.lowering import Buffer, Lowering
from .inductor.traits import traits_of
from .lifetimes import Lifetime


class Estimate(NamedTuple):
    """Each half's bytes call by call. Its last entry is what the half leaves behind."""

    forward: list[int]
    backward: list[int]
    at_peak: list[Node]  # What backward has computed and holds, if the peak is there.
    elsewhere: int = 0  # What the graph's choices add to the peak by way of other segments.
    forward_lives: Sequence[Lifetime] = ()
    backward_lives: Sequence[Lifetime] = ()
    saved: Sequence[Lifetime] = ()  # What backward is handed, other than inputs and outputs.

    @property
    def peak(self) -> int:
        return max(self.forward + self.backward) + self.elsewhere

    def exceeds(self, other: "Estimate") -> bool:
        return self.peak > other.peak + config.NEGLIGIBLE_BYTES


def estimate(pair: GraphPair) -> Estimate:
    """Weights, and inputs that existed before the step, count for nothing."""
    given = {node: _buffer(node) for node in pair.activations}
    forward = Lowering(pair, given, is_forward=True)
    forward.lower(pair.forward, [*pair.outputs, *pair.saved.values()])
    relaid = pair.saved_relaid
    saved = {
        name: forward.in_new_layout(node) if node in relaid else forward.stored(node)
        for name, node in pair.saved.items()
    }
    received = {name: buffer for name, buffer in saved.items() if buffer is not None}
    received |= {node: _buffer(node) for node in pair.tangents}
    copies = {node: _buffer(node) for node in pair.copied}
    backward = Lowering(pair, received | copies, is_forward=False)
    backward.lower(pair.backward, pair.gradients)

    def buffers(lowering: Lowering, values: Collection[Node]) -> set[Buffer]:
        return set(filter(None, map(lowering.stored, values)))

    outputs, gradients = buffers(forward, pair.outputs), buffers(backward, pair.gradients)
    for_backward = {*filter(None, saved.values()), *copies.values()}
    inputs = set(given.values())
    leaving = {*outputs, *for_backward, *inputs}
    first, _, early = allocate_for(forward.kernels, {*inputs, *copies.values()}, leaving, pair)
    kept = outputs - buffers(forward, pair.passed_on) if pair.caller_holds_outputs else set()
    tangents = {received[node] for node in pair.tangents}
    # The next segment's gradient is freed after its last use. Another may be the caller's.
    staying = {*kept, *gradients, *(() if pair.passed_on else tangents)}
    alive = {*for_backward, *kept, *received.values()}
    given_by_forward = inputs | tangents, outputs
    second, at_peak, late = allocate_for(backward.kernels, alive, staying, pair, *given_by_forward)
    first.append(sum(b.nbytes for b in for_backward | kept))
    left = kept | buffers(backward, {*pair.gradients} - {*pair.consumed})
    second.append(sum(b.nbytes for b in left))
    at_peak = at_peak if max(second) >= max(first) else []
    own = [Lifetime(b.node, b.nbytes, range(1), "saved") for b in for_backward - inputs - outputs]
    return Estimate(first, second, at_peak, pair.held_again * first[-1], early, late, own)


def estimate_forward(graph: Graph, *, fuses: bool = True) -> Estimate:
    """For a graph that has no backward."""
    results = graph.output_node().all_input_nodes
    return estimate(GraphPair(constants_of(graph), list(graph.nodes), results, fuses=fuses))


def _buffer(node: Node) -> Buffer:
    traits = traits_of(node)
    return Buffer(node, traits.nbytes, traits.elements)
