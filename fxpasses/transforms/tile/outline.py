"""Replacing a stretch of a graph by its loops."""

import math
import operator
from collections.abc import Collection

import torch
from torch.fx import Graph, Node

from ... import _torch
from ...graph.builder import Builder
from ...graph.meta import SENSITIVE
from ...graph.nodes import parts_of, reads_only_metadata
from ...graph.values import bytes_of, elements_of, shape_of, tensors_in, value_of
from ...liveness.estimate import estimate_forward
from ...ops.registry import (
    GROUPED_MATMULS,
    KERNEL_COPIES,
    MULTIPLICATIONS,
    QUANTIZED_MATMULS,
    SCRATCH,
)
from ...planning.tiles.length import Footprint
from ...planning.tiles.price import footprint_of
from ...planning.tiles.stretch import Loop, Stretch
from ...runtime.tiles import in_tiles
from ...runtime.tiles.program import TileProgram
from .body import Body
from .resize import laid_out_as
from .results import Results


def outline(stretch: Stretch) -> list[Node]:
    """Returns the loops' calls."""
    graph, seed = stretch.survey.graph, stretch.seed
    origin = parts_of(seed)[0]
    bodies = [Body(n, stretch, Builder(n.results[0], origin)) for n in stretch.loops]
    finishes = [Results(body).finish for body in bodies]
    footprints = [footprint_of(body.loop, stretch, _temporaries(body)) for body in bodies]
    most = max((footprint.temporaries for footprint in footprints), default=0)
    pairs = zip(footprints, stretch.loops, strict=True)
    footprints = [own._replace(most=most, fixed=_fixed_bytes(loop)) for own, loop in pairs]
    if stretch.is_pinned:
        footprints = [Footprint(*map(max, zip(*footprints, strict=True)))] * len(bodies)
    calls, replacements = [], {}
    for body, finish, footprint in zip(bodies, finishes, footprints, strict=True):
        calls.append(call := _call(body, footprint))
        places = enumerate(body.results)
        made = {node: body.outer.call(operator.getitem, call, index) for index, node in places}
        for node, finished in finish.items():
            build = Builder(body.outer.before, origin=node)
            value = build.cast(finished(build, made), value_of(node).dtype)
            replacements[node] = laid_out_as(build, value, node)
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
    _forget_shapes(graph, stretch.maps)
    _torch.sort_topologically(graph)
    graph.eliminate_dead_code()
    return calls


def _temporaries(body: Body) -> float:
    graph, seed = body.finish(), body.stretch.seed
    peak = estimate_forward(graph, fuses=body.stretch.survey.fuses).peak
    peak += max(map(KERNEL_COPIES, graph.nodes))
    # No dry run checks a body that is not compiled, in which a reshape or a scatter may copy.
    peak += 0 if body.stretch.survey.fuses else bytes_of(seed)
    return round(max(peak / elements_of(seed), tensors_in([seed])[0].itemsize / 4), 2)


def _fixed_bytes(loop: Loop) -> int:
    weights = (SCRATCH(node) for node, _ in loop.computed if node in QUANTIZED_MATMULS)
    sums = (bytes_of(node) for node, axis in loop.computed if node in GROUPED_MATMULS and not axis)
    return max(weights, default=0) + sum(sums)


def _call(body: Body, footprint: Footprint) -> Node:
    stretch, build = body.stretch, body.outer
    multiplications = sum(MULTIPLICATIONS(node) for node, _ in body.loop.computed)
    program = TileProgram(
        body.build.graph.python_code("self").src.strip(),
        *(list(body.inputs.values()), list(body.results.values()), footprint),
        multiplications=round(multiplications / elements_of(stretch.seed), 2),
        is_pinned=stretch.is_pinned,
        is_compiled=stretch.survey.fuses,
    )
    extent = build.lengths([stretch.length, math.prod(shape_of(stretch.seed))])
    sizes, device = build.lengths(list(body.build.sizes)), value_of(build.origin).device
    call = build.call(in_tiles(), list(body.given.values()), sizes, *extent, device, program.text())
    call.meta |= {SENSITIVE: True} if stretch.is_pinned else {}
    return call


def _forget_shapes(graph: Graph, members: Collection[Node]) -> None:
    """Nothing is to be computed for the sake of its shape alone."""
    for node in [n for member in members for n in member.users if reads_only_metadata(n)]:
        if isinstance(value_of(node), torch.SymInt):
            node.replace_all_uses_with(*Builder(node).lengths([value_of(node)]))
        if not node.users:
            graph.erase_node(node)
