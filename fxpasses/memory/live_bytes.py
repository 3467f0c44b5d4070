"""The one model of memory: the bytes that are alive at each point of a step.

It follows Inductor from the graphs alone: what is stored (`kernels`), which loops are fused
(`fusion`), their order (`ordering`), and when each buffer is allocated, overwritten
and freed.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch.fx import Node

from .device import Constants
from .fusion import fused, share_outer_loops
from .kernels import Buffer, Kernel, Lowering
from .operators import traits_of
from .ordering import for_least_peak
from .step import Step

# Less than this is lost in an allocator's rounding, and is no reason to decline a rewrite.
NEGLIGIBLE_BYTES = 64 * 1024


class Estimate(NamedTuple):
    """Each half's bytes call by call. Its last entry is what the half leaves behind."""

    forward: list[int]
    backward: list[int]
    at_peak: list[Node]  # What backward has computed and holds, if the peak is there.

    @property
    def peak(self) -> int:
        return max(self.forward + self.backward)

    def exceeds(self, other: "Estimate") -> bool:
        return self.peak > other.peak + NEGLIGIBLE_BYTES


def estimate(step: Step) -> Estimate:
    """Weights, and inputs that existed before the step, count for nothing."""
    given = {node: _buffer(node) for node in step.activations}
    forward = Lowering(step.constants, given, step.packed_sizes)
    forward.lower(step.forward, [*step.outputs, *step.saved.values()], step.relaid)
    relaid = step.saved_relaid
    saved = {
        name: forward.in_new_layout(node) if node in relaid else forward.stored(node)
        for name, node in step.saved.items()
    }
    received = {name: buffer for name, buffer in saved.items() if buffer is not None}
    received |= {node: _buffer(node) for node in step.tangents}
    copies = {node: _buffer(node) for node in step.copied}
    backward = Lowering(step.constants, received | copies, {})
    backward.lower(step.backward, step.gradients, step.relaid)

    def buffers(lowering: Lowering, nodes: Collection[Node]) -> set[Buffer]:
        return set(filter(None, map(lowering.stored, nodes)))

    outputs, gradients = buffers(forward, step.outputs), buffers(backward, step.gradients)
    for_backward = {*filter(None, saved.values()), *copies.values()}
    leaving = {*outputs, *for_backward, *given.values()}
    first, _ = _run(forward.kernels, [*given.values(), *copies.values()], leaving, step.constants)
    kept = outputs if step.caller_holds_outputs else set()
    # Autograd holds the outputs' gradients until the whole graph has run.
    staying = {*kept, *gradients, *(received[node] for node in step.tangents)}
    alive = {*for_backward, *kept, *received.values()}
    second, at_peak = _run(backward.kernels, alive, staying, step.constants, outputs)
    first.append(_total(for_backward | kept))
    second.append(_total(kept | buffers(backward, step.lasting_gradients)))
    return Estimate(first, second, at_peak if max(second) >= max(first) else [])


def _buffer(node: Node) -> Buffer:
    traits = traits_of(node)
    return Buffer(node, traits.nbytes, traits.elements)


def _total(buffers: Collection[Buffer]) -> int:
    return sum(buffer.nbytes for buffer in buffers)


def _run(
    kernels: Sequence[Kernel],
    at_start: Collection[Buffer],
    at_end: Collection[Buffer],
    constants: Constants,
    read_only: Collection[Buffer] = (),
) -> tuple[list[int], list[Node]]:
    """The bytes alive during each call, and the nodes that were made and are alive at the most."""
    kernels = for_least_peak(fused(kernels, at_end), at_end)
    if constants.groups_loops:
        share_outer_loops(kernels, at_end)
    members = [member for kernel in kernels for member in kernel.members or [kernel]]
    last_reader = {buffer: member for member in members for buffer in member.reads}
    alive, made = set(at_start), dict[Buffer, None]()
    total = highest = _total(alive)
    totals, at_peak = [total], []
    for call in _calls(kernels, constants):
        stored = {buffer for kernel in call for buffer in kernel.writes}
        members = [member for kernel in call for member in kernel.members or [kernel]]
        for member in members:
            # A loop writes over an operand that it is the last to read, element by element.
            spare = [
                buffer
                for buffer, is_in_step in member.reads.items()
                if is_in_step and last_reader[buffer] is member and buffer in alive
                if buffer not in at_end and buffer not in read_only
            ]
            for buffer in filter(stored.__contains__, member.writes):
                twin = next((b for b in spare if _is_like(b, buffer)), None)
                if twin is None:
                    total += buffer.nbytes
                else:
                    spare.remove(twin)
                    alive.remove(twin)
                alive.add(buffer)
                made[buffer] = None
        totals.append(total + call[0].scratch)
        if totals[-1] > highest:
            highest, at_peak = totals[-1], [buffer.node for buffer in made if buffer in alive]
        for buffer in _ending(members, last_reader):
            if buffer in alive and buffer not in at_end:
                alive.remove(buffer)
                made.pop(buffer, None)
                total -= buffer.nbytes
    return totals, at_peak


def _calls(kernels: Sequence[Kernel], constants: Constants) -> Iterator[list[Kernel]]:
    for is_loop, run in itertools.groupby(kernels, lambda kernel: kernel.elements is not None):
        together = list(run)
        yield from [together] if is_loop and constants.groups_loops else ([k] for k in together)


def _ending(call: list[Kernel], last_reader: Mapping[Buffer, Kernel]) -> Iterator[Buffer]:
    for kernel in call:
        touched = (*kernel.reads, *kernel.writes)
        yield from (buffer for buffer in touched if last_reader.get(buffer, kernel) is kernel)


def _is_like(first: Buffer, second: Buffer) -> bool:
    return (first.nbytes, first.elements) == (second.nbytes, second.elements)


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
