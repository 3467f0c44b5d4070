"""Run attention without its mask of length by length."""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ... import _torch, config
from ...config import constants_for
from ...graph.builder import Builder, computed_on_host, erase_unused
from ...graph.nodes import ancestors, inputs_of
from ...graph.segments import steps_of
from ...graph.storage import storages_of
from ...graph.strides import memory_order
from ...graph.values import (
    are_equal,
    example_sizes,
    has_shape,
    shape_of,
    tensor_nodes,
    tensor_of,
    tensors_in,
    value_of,
)
from ...ops.effects import written_storages
from ...ops.registry import Group, is_pythons
from ...runtime.attention import attention_operators
from ...runtime.attention.cover import MaskTile, TileKind, cover
from ...runtime.attention.kernels import lacks_kernel
from ...runtime.attention.mask import Mask, MaskProgram
from ..infra import Pass, context_of
from .calls import (
    PARAMETERS,
    AttentionCall,
    before_repeating,
    call_with_sinks,
    fused_call,
    masks_of_scores,
)
from .expression import MaskExpression, WholeMask

# With Python's operators, all that a constant vector may be made of. None is random.
EXACT = Group(
    """arange ones zeros full new_ones cumsum diff to bool expand unsqueeze view reshape contiguous
    logical_and logical_not"""
)


class DropCausalMasks(Pass):
    """Under a budget, keep only the vectors that a mask is computed from, element by element.

    1. A causal mask, padding, a window, packed documents and any mix of them are such masks.
    2. Each step finds which keys each row sees. Rows that are causal or dense get a kernel with no
       mask, the others get theirs a tile at a time, and keys that a tile does not see are skipped.
    3. A small constant mask that is the lower triangle becomes `is_causal=True`.
    4. Keys and values that were repeated for the query's heads are read as they were.
    5. Attention that is written out with sinks runs in the same way. Any other that is written out
       makes its own mask, so that a plan can tile it together with the scores.

    A mask that comes into the graph whole, or from any other operator, is read by tiles too.
    It leaves a mask that takes a gradient or is written to, and fused attention with dropout, whose
    random numbers could change.
    """

    def rewrite(self, graph_module: GraphModule) -> bool:
        context = context_of(graph_module)
        if not context.policy.drops_causal_masks:
            return False
        masks, changed = _Masks(graph_module.graph), False
        rewrites = self._fuse, self._remake_mask
        for rewrite, node in itertools.product(rewrites, steps_of(graph_module.graph)):
            try:
                changed |= rewrite(node, masks)
            except WholeMask as whole:
                self._stays_whole(node, *whole.args)
        context.changed_gradients |= changed
        return changed

    def _stays_whole(self, reader: Node, cause: Node, reason: str) -> None:
        place = reader if cause.op == "placeholder" else cause
        self.remark(place, f"the mask stays whole: {reason}", applied=False)

    def _fuse(self, node: Node, masks: "_Masks") -> bool:
        if not node.users or (call := fused_call(node) or call_with_sinks(node)) is None:
            return False
        mask = masks.expression(call.mask)
        if reason := _objection(call, masks):
            if call.sinks is None:
                raise WholeMask(node, reason)
            return False
        for cause, reason in mask.whole.items():
            self._stays_whole(node, cause, reason)
        if mask.whole and not _can_cover(mask, call):
            return False
        if call.sinks is None and masks.is_triangle(mask):
            given = dict(zip(PARAMETERS, node.args, strict=False)) | node.kwargs
            node.args, node.kwargs = (), given | {"attn_mask": None, "is_causal": True}
            self.remark(node, "its mask is the causal one, so none is made")
            erase_unused(call.mask)
            return True
        build, result = Builder(node), value_of(node)
        operands = [call.query, *_unrepeated(call, masks, build)]
        # Autocast would have cast them.
        operands = [
            n if value_of(n).dtype == result.dtype else build.call("to", n, result.dtype)
            for n in operands
        ]
        settings = *masks.covered(mask, call.query), call.scale, memory_order(result)
        both = build.call(attention_operators().forward, *operands, call.sinks, *settings)
        new = build.call(operator.getitem, both, 0)
        new.meta["example_value"] = result
        node.replace_all_uses_with(new)
        erase_unused(node)
        self.remark(
            new, "it runs in tiles, which skip what is masked and get a mask only if they need one"
        )
        return True

    def _remake_mask(self, node: Node, masks: "_Masks") -> bool:
        found = masks_of_scores(node) if node.users else []
        build, masked = Builder(node), list(map(masks.expression, found))
        for cause, reason in (each for mask in masked for each in mask.whole.items()):
            raise WholeMask(cause, reason)
        for mask, lengths in [(mask, _lengths(build, mask.mask)) for mask in masked]:
            given = mask.vectors, mask.program(), *lengths, value_of(node).device
            node.replace_input_with(mask.mask, build.call(attention_operators().whole_mask, *given))
            erase_unused(mask.mask)
            self.remark(node, "the mask is made again here, so that it is tiled with the scores")
        return bool(found)


class _Masks:
    """What is worked out once for each mask of a graph."""

    def __init__(self, graph: Graph) -> None:
        steps = steps_of(graph)
        self._writes = {each: node for node in steps for each in written_storages([node])}
        self.chooses_kernels = any(map(_torch.dynamo.chooses_attention_kernels, steps))
        kinds = _torch.dynamo.differentiates, _torch.dynamo.starts_forward_ad
        self.has_derivatives = any(is_one(step) for is_one in kinds for step in steps)
        self.expression = functools.cache(lambda mask: MaskExpression(mask, self._writes))
        self.is_triangle = functools.cache(self._is_triangle)
        self._covered: dict[MaskExpression, tuple[Any, ...]] = {}

    def is_written_after(self, step: Node, nodes: Iterable[object]) -> bool:
        return any(step < self._writes[n] for n in storages_of(nodes) if n in self._writes)

    def covered(self, mask: MaskExpression, query: Node) -> tuple[Any, ...]:
        """Its table of tiles, its vectors and its program. They are made where the mask was."""
        if mask not in self._covered:
            after = max(inputs_of(query.graph)[-1], mask.mask).next
            build, program = (
                Builder(after, origin=query if mask.whole else mask.mask),
                mask.program(),
            )
            _, heads, _, width = example_sizes(shape_of(query))
            sizes = *_lengths(build, mask.mask), heads * width, value_of(query).device
            both = build.call(attention_operators().cover_mask, mask.vectors, program, *sizes)
            table, copies = (build.call(operator.getitem, both, i) for i in (0, 1))
            places = itertools.count()
            vectors = [
                node
                if node in mask.uncopied
                else build.call(operator.getitem, copies, next(places))
                for node in mask.vectors
            ]
            erase_unused(copies)
            dtypes = [value_of(node).dtype for node in mask.vectors]
            packed = MaskProgram.parse(program).with_packed_matrices(dtypes)
            self._covered[mask] = table, vectors, packed.text()
        return self._covered[mask]

    def _is_triangle(self, mask: MaskExpression) -> bool:
        steps, (*_, rows, keys) = ancestors(mask.vectors), shape_of(mask.mask)
        counts = [tensor.numel() for tensor in tensors_in([mask.mask, *steps])]
        is_small = all(isinstance(n, int) and n <= config.MOST_MASK_ELEMENTS for n in counts)
        is_constant = not mask.whole and all(
            node in EXACT or is_pythons(node.target) for node in steps
        )
        if not (is_small and is_constant) or self._writes.keys() & storages_of(steps):
            return False
        with _torch.unset_fake():
            host = Mask(mask.program(), [*map(computed_on_host, mask.vectors)], torch.device("cpu"))
            return cover(host, rows, keys, 1) == [MaskTile(-1, 0, rows, 0, keys, TileKind.CAUSAL)]


def _objection(call: AttentionCall, masks: _Masks) -> str | None:
    query, key, value = tensors = [value_of(node) for node in (call.query, call.key, call.value)]
    if call.has_dropout:
        return "another kernel might draw another dropout"
    if masks.chooses_kernels:
        return "your code chooses attention's kernels"
    if masks.has_derivatives:
        return "the graph takes a derivative itself"
    if not call.sinks and value_of(call.mask).dtype not in (torch.bool, value_of(call.node).dtype):
        return "it has another dtype than the result"
    is_plain = all(type(n) is _torch.FakeTensor and tensor_of(n) is not None for n in tensors)
    if not is_plain or any(each.ndim != 4 or are_equal(each.numel(), 0) for each in tensors):
        return "its operands are no plain batches of heads"
    is_whole = has_shape(call.node, [*query.shape[:3], value.size(3)])
    is_whole &= has_shape(call.value, [*key.shape[:3], value.size(3)])
    lengths = zip(shape_of(call.mask)[-2:], (query.size(2), key.size(2)), strict=True)
    if not (
        is_whole
        and are_equal(query.size(0), key.size(0))
        and all(itertools.starmap(are_equal, lengths))
    ):
        return "its operands are broadcast"
    if call.sinks and masks.is_written_after(min(call.query, call.key), call[1:]):
        return "an operand is written to"
    return lacks_kernel(query, value, value_of(call.node).dtype)


def _lengths(build: Builder, mask: Node) -> list[Any]:
    if (lengths := build.from_inputs(shape_of(mask)[-2:])) is None:
        raise WholeMask(mask, "the graph's inputs do not tell its size")
    return lengths


def _unrepeated(call: AttentionCall, masks: _Masks, build: Builder) -> list[Node]:
    """The key and the value, with each head once."""
    key, value = map(before_repeating, (call.key, call.value))
    is_shared = key and value and has_shape(key, shape_of(value))
    if not is_shared or masks.is_written_after(min(call.key, call.value), [key, value, *call[2:4]]):
        return [call.key, call.value]
    return [
        build.call("squeeze", n, 2) if value_of(n).ndim > 4 else n
        for n in tensor_nodes([key, value])
    ]


def _can_cover(mask: MaskExpression, call: AttentionCall) -> bool:
    """For one that exists anyway, so that tiles can only save time and a bias.

    Backward may read a matrix that has no copy only if eager mode's reads it too.
    """
    rows, device = shape_of(mask.mask)[-2], value_of(call.node).device
    is_long = not isinstance(rows, int) or rows > constants_for(device).rows_of_a_mask_tile
    is_read = not call.sinks and storages_of(mask.uncopied) == storages_of([mask.mask])
    is_here = all(value_of(node).device == device for node in mask.whole)
    return is_long and is_here and (is_read or not mask.uncopied)
