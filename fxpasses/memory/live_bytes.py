"""The one model of memory: the bytes that are alive at each point of a step.

It follows Inductor from the graphs alone: what is stored (`kernels`), which loops are fused
(`fusion`), in which order they run (`ordering`), and when memory is taken and freed (`allocation`).
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch.fx import Graph, Node

from .allocation import Life, run
from .kernels import Buffer, Lowering
from .operators import traits_of
from .step import Step, inference_step

# Less than this is lost in an allocator's rounding, and is no reason to decline a rewrite.
NEGLIGIBLE_BYTES = 64 * 1024


class Estimate(NamedTuple):
    """Each half's bytes call by call. Its last entry is what the half leaves behind."""

    forward: list[int]
    backward: list[int]
    at_peak: list[Node]  # What backward has computed and holds, if the peak is there.
    elsewhere: int = 0  # What the graph's choices add to the peak by way of other segments.
    forward_lives: Sequence[Life] = ()
    backward_lives: Sequence[Life] = ()
    saved: Sequence[Life] = ()  # What backward is handed, other than inputs and outputs.

    @property
    def peak(self) -> int:
        return max(self.forward + self.backward) + self.elsewhere

    def exceeds(self, other: "Estimate") -> bool:
        return self.peak > other.peak + NEGLIGIBLE_BYTES


def estimate(step: Step) -> Estimate:
    """Weights, and inputs that existed before the step, count for nothing."""
    given = {node: _buffer(node) for node in step.activations}
    forward = Lowering(step.constants, given, sizes=step.packed_sizes)
    forward.lower(
        step.forward, [*step.outputs, *step.saved.values()], step.relaid, fuses=step.fuses
    )
    relaid = step.saved_relaid
    saved = {
        name: forward.in_new_layout(node) if node in relaid else forward.stored(node)
        for name, node in step.saved.items()
    }
    received = {name: buffer for name, buffer in saved.items() if buffer is not None}
    received |= {node: _buffer(node) for node in step.tangents}
    copies = {node: _buffer(node) for node in step.copied}
    backward = Lowering(step.constants, received | copies, waits=step.waits)
    backward.lower(step.backward, step.gradients, step.relaid, fuses=step.fuses)

    def buffers(lowering: Lowering, values: Collection[Node]) -> set[Buffer]:
        return set(filter(None, map(lowering.stored, values)))

    outputs, gradients = buffers(forward, step.outputs), buffers(backward, step.gradients)
    for_backward = {*filter(None, saved.values()), *copies.values()}
    inputs = set(given.values())
    leaving = {*outputs, *for_backward, *inputs}
    first, _, early = run(forward.kernels, {*inputs, *copies.values()}, leaving, step)
    kept = outputs - buffers(forward, step.passed_on) if step.caller_holds_outputs else set()
    tangents = {received[node] for node in step.tangents}
    # The next segment's gradient is freed after its last use. Another may be the caller's.
    staying = {*kept, *gradients, *(() if step.passed_on else tangents)}
    alive = {*for_backward, *kept, *received.values()}
    second, at_peak, late = run(backward.kernels, alive, staying, step, inputs | tangents, outputs)
    first.append(_total(for_backward | kept))
    second.append(_total(kept | buffers(backward, step.lasting_gradients)))
    at_peak = at_peak if max(second) >= max(first) else []
    own = [Life(b.node, b.nbytes, range(1)) for b in for_backward - inputs - outputs]
    return Estimate(first, second, at_peak, step.held_again * first[-1], early, late, own)


def peak_of_inference(graph: Graph, *, fuses: bool = True) -> int:
    return estimate(dataclasses.replace(inference_step(graph), fuses=fuses)).peak


def _buffer(node: Node) -> Buffer:
    traits = traits_of(node)
    return Buffer(node, traits.nbytes, traits.elements)


def _total(buffers: Collection[Buffer]) -> int:
    return sum(buffer.nbytes for buffer in buffers)


def across_graphs(graphs: Sequence[tuple[Sequence[int], Sequence[int], int]]) -> list[list[int]]:
    """Each half's bytes in a step that runs the forwards in order, and the backwards in reverse.

    A graph is given as its two halves' bytes, and what it holds between them.
    """
    halves, others = [], 0
    for forward, _, held in graphs:
        halves.append([others + total for total in forward])
        others += held
    for _, backward, held in reversed(graphs):
        others -= held
        halves.append([others + total for total in backward])
        others += backward[-1]
    return halves
