"""Replacing the wide part of a graph by loops over tiles."""

import operator
from collections.abc import Collection

import torch
from torch.fx import Graph, Node

from ... import _torch, config
from ...graph.builder import Builder
from ...graph.meta import SENSITIVE
from ...graph.nodes import aten, is_collective, is_mutable, reads_only_metadata
from ...graph.storage import is_view, readers_of
from ...graph.values import bytes_of, shape_of, value_of
from ...ops.axes import Layout, Use, whole
from ...ops.registry import CASTS, RANDOM
from ...runtime.tile_loop import Tail, TileProgram, in_tiles, sum_dtype
from .body import Body, Input, as_matrix, from_matrix
from .regions import Loop, Refusal, Regions


def outline(graph: Graph, heads: Collection[Node], *, is_compiled: bool) -> None:
    regions = Regions(graph, heads)
    tangled = [loop for loop in regions.loops if not _is_elementwise(loop, regions)]
    apart = Regions(graph, heads, [node for loop in tangled for node in _costly_sums(loop)])
    if all(_is_elementwise(loop, apart) for loop in apart.loops if _costly_sums(loop)):
        regions = apart
    for head in heads:
        if sum(head in loop.heads for loop in regions.loops) > config.MOST_RUNS_OF_A_HEAD:
            raise Refusal([head], head, "the loss goes back to them too often")
    by_classes = [bool(_costly_sums(n)) and _is_elementwise(n, regions) for n in regions.loops]
    pairs, order = zip(regions.loops, by_classes, strict=True), _with_effects(graph)
    bodies = [Body(loop, regions, by_classes=flag, fuses=is_compiled) for loop, flag in pairs]
    calls, results = [], dict[Node, Node]()
    for loop, body in zip(regions.loops, bodies, strict=True):
        calls.append(_call(loop, body, is_compiled))
        results |= _results(calls[-1], loop, regions)
    for old, new in results.items():
        old.replace_all_uses_with(new)
    # A view may stay, of logits that the loop returns.
    wide = [n for n, member in regions.members.items() if member.is_wide and not is_view(n)]
    _forget_shapes(graph, regions.members)
    _torch.sort_topologically(graph)
    graph.eliminate_dead_code()
    alive = set(graph.nodes)
    for node in filter(alive.__contains__, reversed(wide)):
        raise Refusal(regions.members[node].heads, node, "something else still reads them")
    if _with_effects(graph) != [node for node in order if node in alive]:
        raise Refusal(heads, calls[0], "random numbers or collectives would change their order")


def _is_elementwise(loop: Loop, regions: Regions) -> bool:
    return Body(loop, regions, by_classes=True).is_elementwise


def _costly_sums(loop: Loop) -> list[Node]:
    """The half-precision sums over rows whose float32 totals would rival the logits."""
    totals = {node: _widening(node) * bytes_of(node) for node in loop.tails}
    sums = ((node, tail) for node, tail in loop.tails.items() if tail.sums_rows)
    return [node for node, tail in sums if totals[node] > config.TILE_SHARE * bytes_of(tail.wide)]


def _widening(node: Node) -> float:
    dtype, readers = value_of(node).dtype, readers_of(node)
    # Under autocast the gradient is float32 in the end, so its total costs nothing.
    while len(readers) == 1 and (readers[0] in CASTS or readers[0].target is aten.mul.Tensor):
        node, readers = readers[0], readers_of(readers[0])
    is_free = value_of(node).dtype == sum_dtype(dtype)
    return 0 if is_free else sum_dtype(dtype).itemsize / dtype.itemsize


def _call(loop: Loop, body: Body, is_compiled: bool) -> Node:
    build = Builder(min([*loop.results, *loop.tails]), origin=body.heads[-1])
    tails = [Tail(body.buffer_of[n], t.sums_rows, t.is_transposed) for n, t in loop.tails.items()]
    inputs = [_input(build, given, body.heads[0]) for given in body.inputs]
    source = body.graph.python_code("self").src.strip()
    program = TileProgram(
        *(source, tuple(body.buffers), tuple(body.results), tuple(tails)),
        temporaries=body.temporaries([value_of(node) for node in inputs]),
        by_classes=body.by_classes,
        is_compiled=is_compiled,
    )
    lefts, rights = ([head.args[side] for head in body.heads] for side in (-2, -1))
    biases = [head.args[0] if head.target is aten.addmm.default else None for head in body.heads]
    products = loop.tails.values()
    factors = [build.permute(n.factor, [1, 0] if n.is_transposed else [0, 1]) for n in products]
    call = build.call(in_tiles(), lefts, rights, biases, inputs, factors, program.text())
    call.meta |= {SENSITIVE: True} if body.by_classes else {}
    return call


def _input(build: Builder, given: Input, head: Node) -> Node:
    device = value_of(head).device
    if isinstance(given, Node):
        dtype = torch.int64 if isinstance(value_of(given), torch.SymInt) else torch.float64
        return build.call(aten.scalar_tensor.default, given, dtype=dtype, device=device)
    if isinstance(given, Use):
        # With no dimension, a tensor does not decide the dtype of a result.
        return as_matrix(build, given) if shape_of(given.node) else given.node
    rows = build.lengths(shape_of(head)[:1])
    kept = build.full(rows, True, torch.bool)
    for cut in given.cuts:
        *sizes, start, stop, step = build.lengths(cut)
        kept = build.call(aten.slice.Tensor, build.reshape(kept, sizes), 1, start, stop, step)
    return as_matrix(build, whole(kept, Layout(None, given.cuts)), fill=0)


def _results(call: Node, loop: Loop, regions: Regions) -> dict[Node, Node]:
    found, before = {}, call.next
    for index, node in enumerate([*loop.results, *loop.tails]):
        build = Builder(before, origin=node)
        result, dtype = build.call(operator.getitem, call, index), value_of(node).dtype
        if node in loop.tails:
            found[node] = build.cast(result, dtype)
        else:
            found[node] = from_matrix(build, result, whole(node, regions.members[node].layout))
    return found


def _forget_shapes(graph: Graph, members: Collection[Node]) -> None:
    """Nothing is to be computed for the sake of its shape alone."""
    for node in [n for member in members for n in member.users if reads_only_metadata(n)]:
        if isinstance(value_of(node), torch.SymInt):
            node.replace_all_uses_with(*Builder(node).lengths([value_of(node)]))
        if not node.users:
            graph.erase_node(node)


def _with_effects(graph: Graph) -> list[Node]:
    return [n for n in graph.nodes if n in RANDOM or is_collective(n) or is_mutable(n)]
