"""Compiling each distinct segment of a graph once, and linking them."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from .. import _torch
from ..graph.effects import effects_of
from ..graph.likeness import graph_key
from ..graph.nodes import outputs, value_of
from ..graph.segments import Boundary, Segment, is_float_input
from ..graph.storage import storages_of, tensors_in
from ..memory.levels import Menu
from ..pipeline import Observer
from ..runtime.chain import MOST_SEEDS, Chain, Link


class Compiled(NamedTuple):
    function: Callable[..., Any]
    seeds_read: int
    menu: Menu | None = None


CompileSegment = Callable[[GraphModule, Sequence[Any], Boundary, Observer], Compiled]


def compile_chain(
    whole: GraphModule,
    inputs: Sequence[Any],
    segments: Sequence[Segment],
    compile_segment: CompileSegment,
    observer: Observer,
    *,
    shares_seeds: bool,
) -> tuple[Chain, list[Menu | None]]:
    examples = dict(zip(whole.graph.find_nodes(op="placeholder"), inputs, strict=True))
    equal: dict[Hashable, list[Segment]] = defaultdict(list)
    for segment in segments:
        equal[_key(segment, whole)].append(segment)
    floats = {id(segment): _float_names(segment) for segment in segments}
    compiled: dict[int, Compiled] = {}
    for group in equal.values():
        first = group[0]
        # What any but the last segment saves is still held when a later one peaks.
        again = max(len(group) - 1, int(first is not segments[-1]))
        boundary = dataclasses.replace(first.boundary, held_again=again)
        given = _examples(first, examples)
        if shares_seeds:
            boundary = dataclasses.replace(boundary, seeds=len(given))
            given.append(_torch.dynamo.example_tensor([MOST_SEEDS], torch.int64, _device(first)))
            _torch.graphs.add_input(first.graph, "step_seeds", given[-1])
        twins = [floats[id(segment)] for segment in group]
        with _torch.dynamo.compiling_part(twins, list(floats.values())):
            part = _torch.graphs.part_of(whole, first.graph)
            result = compile_segment(part, given, boundary, observer.for_segments(group))
        compiled |= dict.fromkeys(map(id, group), result)
    observer.was_chained(segments)
    parts = [compiled[id(segment)] for segment in segments]
    return _linked(whole, segments, parts, shares_seeds), [part.menu for part in parts]


def _key(segment: Segment, whole: GraphModule) -> Hashable:
    written = storages_of(node for step in segment.steps for node in effects_of(step).written)
    # AOTAutograd compiles for the very way in which written inputs overlap.
    inputs = [node for node in segment.inputs if not written.isdisjoint(storages_of([node]))]
    overlaps = len(storages_of(inputs)) < len(inputs)
    kinds = tuple(isinstance(value_of(node), torch.nn.Parameter) for node in segment.inputs)
    return graph_key(segment.graph, whole), segment.boundary, kinds, overlaps and id(segment)


def _examples(segment: Segment, examples: Mapping[Node, Any]) -> list[Any]:
    pairs = zip(segment.inputs, segment.graph.find_nodes(op="placeholder"), strict=True)
    return [examples[node] if node in examples else value_of(own) for node, own in pairs]


def _float_names(segment: Segment) -> list[str]:
    return [str(value_of(node)) for node in segment.graph.nodes if is_float_input(node)]


def _device(segment: Segment) -> torch.device:
    devices = (tensor.device for tensor in tensors_in(segment.steps))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _linked(
    whole: GraphModule, segments: Sequence[Segment], compiled: list[Compiled], shares_seeds: bool
) -> Chain:
    inputs = whole.graph.find_nodes(op="placeholder")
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
        finished = [
            for_segments[node]
            for node in segment.inputs
            if last_reader[node] is segment and for_caller.get(node) != for_segments[node]
        ]
        seeds = (_device(segment), seeds_read) if shares_seeds else None
        links.append(Link(function, read, slots, constant, finished, seeds, told))
    return Chain(links, [node and for_caller[node] for node in outputs(whole.graph)])
