"""Taking a loop's gradients in forward and scaling them in backward, so no matmul runs twice."""

from typing import Any

import torch
from torch.fx import Node

from ...graph.builder import Builder
from ...graph.nodes import aten, maker_of
from ...graph.values import value_of
from ...planning.tiles.pivots import Pivot
from ...planning.tiles.price import sum_dtype
from ...planning.tiles.stretch import Stretch
from ...planning.tiles.survey import Survey
from .resize import laid_out_as, uncut


def take_gradients_early(pivot: Pivot, stretch: Stretch) -> Stretch:
    """Compute the chain again from a pivot of ones, and scale what comes of it.

    Returns the stretch as it then is.
    """
    like, graph = value_of(pivot.node), pivot.node.graph
    build = Builder(pivot.chain[-1], origin=pivot.node)
    copies = {pivot.node: build.full(build.lengths(like.shape), 1, like.dtype)}

    def copied(operand: Node) -> Any:
        is_length = isinstance(value_of(operand), torch.SymInt)
        return build.lengths([value_of(operand)])[0] if is_length else copies.get(operand, operand)

    for node in reversed(pivot.chain):
        build = Builder(node)
        with graph.inserting_before(node):
            copies[node] = graph.node_copy(node, copied)
        copies[node].meta.pop("partitioner_tag", None)
    for node in pivot.results:
        build, dtype, rows = (
            Builder(node),
            value_of(node).dtype,
            stretch.maps[maker_of(node)].result,
        )
        if pivot.axis and rows:
            shape = [-1 if dim == rows.dim else 1 for dim in range(2)]
            scale = build.reshape(uncut(build, pivot.node, pivot.axis, 0), shape)
        else:
            scale = build.reshape(pivot.node, [])
        scaled = build.call(aten.mul.Tensor, build.cast(copies[node], sum_dtype(dtype)), scale)
        node.replace_all_uses_with(laid_out_as(build, build.cast(scaled, dtype), node))
    graph.eliminate_dead_code()
    kept = {*stretch.kept, *(copies[n] for n in (*stretch.kept, *pivot.results) if n in copies)}
    survey = Survey(graph, is_joint=True, fuses=stretch.survey.fuses)
    seed = copies.get(stretch.seed, stretch.seed)
    return Stretch(survey, seed, stretch.axis, stretch.least, kept & {*survey.nodes})
