"""Compiling each distinct segment of a graph once, and linking them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from .. import _torch, config
from ..graph.nodes import inputs_of, outputs
from ..graph.segments import Boundary, Segment
from ..graph.storage import storages_of
from ..graph.values import device_of, value_of
from ..liveness.segment_chain import SegmentOptions
from ..ops.effects import written_storages
from ..runtime.chain import Chain, Link
from ..segmentation.structural_hash import structural_hash


class Compiled(NamedTuple):
    function: Callable[..., Any]
    seeds_read: int | None  # None if no pass has told.
    options: SegmentOptions


def distinct(
    whole: GraphModule, inputs: Sequence[Any], segments: Sequence[Segment], shares_seeds: bool
) -> Iterator[tuple[list[Segment], GraphModule, list[Any], Boundary]]:
    """Each group of equal segments, with the graph, example inputs and boundary of its first."""
    examples = dict(zip(inputs_of(whole.graph), inputs, strict=True))
    equal: dict[Hashable, list[Segment]] = defaultdict(list)
    for segment in segments:
        equal[_key(segment, whole)].append(segment)
    for first, *others in equal.values():
        # What any but the last segment saves is still held when a later one peaks.
        again = max(len(others), int(first is not segments[-1]))
        pairs = zip(first.inputs, inputs_of(first.graph), strict=True)
        given = [examples.get(node, value_of(own)) for node, own in pairs]
        seeds = len(given) if shares_seeds else None
        boundary = replace(first.boundary, held_again=again, seeds=seeds)
        if shares_seeds:
            device = device_of(first.steps)
            given.append(_torch.dynamo.example_tensor([config.MOST_SEEDS], torch.int64, device))
            _torch.graphs.add_input(first.graph, "step_seeds", given[-1])
        yield [first, *others], _torch.graphs.part_of(whole, first.graph), given, boundary


def _key(segment: Segment, whole: GraphModule) -> Hashable:
    written = written_storages(segment.steps)
    # AOTAutograd compiles for the very way in which written inputs overlap.
    inputs = [node for node in segment.inputs if not written.isdisjoint(storages_of([node]))]
    overlaps = len(storages_of(inputs)) < len(inputs)
    kinds = tuple(isinstance(value_of(node), torch.nn.Parameter) for node in segment.inputs)
    return structural_hash(segment.graph, whole), segment.boundary, kinds, overlaps and id(segment)


def linked(
    whole: GraphModule, segments: Sequence[Segment], compiled: list[Compiled], shares_seeds: bool
) -> Chain:
    inputs = inputs_of(whole.graph)
    for_segments = {node: slot for slot, node in enumerate(inputs)}
    for_caller, slot = dict(for_segments), len(inputs)
    last_reader = {node: segment for segment in segments for node in segment.inputs}
    links = []
    for segment, (function, seeds_read, _) in zip(segments, compiled, strict=True):
        slots, constant, told = range(slot, slot + len(segment.outputs)), [], []
        for slot, (node, is_read_later, is_returned) in enumerate(segment.outputs, slots.start):
            for_segments |= {node: slot} if is_read_later else {}
            for_caller |= {node: slot} if is_returned else {}
            if node in segment.told:
                told.append(slot)
            elif is_read_later and not value_of(node).requires_grad:
                constant.append(slot)
        slot = slots.stop
        read = [for_segments[node] for node in segment.inputs]
        last = (node for node in segment.inputs if last_reader[node] is segment)
        finished = [for_segments[n] for n in last if for_caller.get(n) != for_segments[n]]
        seeds = (device_of(segment.steps), seeds_read or 0) if shares_seeds else None
        links.append(Link(function, read, slots, constant, finished, seeds, told))
    return Chain(links, [node and for_caller[node] for node in outputs(whole.graph)])
