"""A segment's options and all of their code, as an entry of AOTAutograd's cache.

Only a segment with symbolic sizes has one, since only its variants are all compiled at once.
"""

import contextvars
import functools
import hashlib
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from .. import _torch
from ..graph.describe import source_of
from ..graph.nodes import is_operator
from ..graph.values import tensor_of, tensors_in, value_of
from ..liveness.segment_chain import SegmentOptions
from ..ops.registry import KERNEL_COPIES, SCRATCH, name_of_op
from ..runtime.budget.segment_state import Code, Variants, run_backward, run_forward
from .stages import Stages

Revive = Callable[[Any, bool], Code]

# The stages of the segment that is being compiled. On a hit they do not run, and are filled in.
skipped_stages = contextvars.ContextVar[Stages]("fxpasses_stages")


@dataclass
class StoredVariants:
    options: SegmentOptions
    seeds_read: int | None
    forwards: Sequence[Any]
    backwards: Sequence[Any] = ()
    reruns: Sequence[Any] = ()

    def forward(self, option: int) -> Code:
        return self.forwards[option]

    def backward(self, option: int) -> Code:
        return self.backwards[option]

    def rerun(self) -> Code:
        return self.reruns[0]


def key_of_options(graph_module: GraphModule, inputs: Sequence[Any]) -> str | None:
    """What they depend on beside the graph: its sizes' names and magnitudes, and its lines.

    None if they cannot be stored.
    """
    nodes, sizes = graph_module.graph.nodes, [n for n in inputs if isinstance(n, torch.SymInt)]
    tensors = tensors_in(nodes)
    values = [*sizes, *(size for tensor in tensors for size in tensor.shape)]
    is_plain = all(tensor_of(t) is not None and type(t) is _torch.FakeTensor for t in tensors)
    if not (sizes and is_plain) or any(map(_torch.sizes.depends_on_data, values)):
        return None
    facts = [
        (str(n), _torch.sizes.example_size(n).bit_length(), _torch.sizes.may_grow(n)) for n in sizes
    ]
    return hashlib.sha256(repr((facts, [*map(source_of, nodes)])).encode()).hexdigest()


def storable_forward(variants: Variants, seeds_read: int | None) -> Any:
    def dump() -> bytes:
        indices, reruns = range(len(variants.options.frontier)), bool(variants.options.rerun)
        codes = map(variants.forward, indices), map(variants.backward, indices)
        return _dumps(variants.options, seeds_read, *codes, [variants.rerun()] if reruns else [])

    return _torch.aot_cache.storable(functools.partial(run_forward, variants), dump, _forward)


def storable_backward(variants: Variants, ticket: int) -> Any:
    run = functools.partial(run_backward, variants, ticket)
    return _torch.aot_cache.storable(run, str(ticket).encode, _backward)


def storable_inference(code: Code, options: SegmentOptions, seeds_read: int | None) -> Any:
    return _torch.aot_cache.storable(code, lambda: _dumps(options, seeds_read, [code]), _forward)


def _dumps(options: SegmentOptions, seeds_read: int | None, *groups: Any) -> bytes:
    stored: dict[int, Any] = {}  # Options share a forward.
    codes = [
        [stored.setdefault(id(c), _torch.aot_cache.without_callable(c)) for c in g] for g in groups
    ]
    return _torch.aot_cache.dumps(
        StoredVariants(replace(options, prepare=None), seeds_read, *codes), _reduced
    )


def _forward(content: bytes, revive: Revive) -> Code:
    variants: StoredVariants = pickle.loads(content)
    whole = variants.forwards[0]
    first = revive(whole, False)
    variants.forwards = [
        first if code is whole else revive(code, False) for code in variants.forwards
    ]
    variants.backwards = [revive(code, True) for code in variants.backwards]
    variants.reruns = [revive(code, False) for code in variants.reruns]
    stages = skipped_stages.get()
    stages.options, stages.seeds_read = variants.options, variants.seeds_read
    stages.restored = variants
    return functools.partial(run_forward, variants) if variants.backwards else first


def _backward(content: bytes, revive: Revive) -> Code:
    return functools.partial(run_backward, skipped_stages.get().restored, int(content))


def _reduced(item: Any) -> Any:
    """Of a graph, a profile needs each node's value and line, and what a formula reads."""
    if isinstance(item, GraphModule):
        return type(None), ()
    if not isinstance(item, Node):
        return NotImplemented
    traces = (node.meta.get("stack_trace") for node in (item, *item.users))
    meta = {"val": value_of(item), "stack_trace": next(filter(None, traces), None)}
    has_formula = is_operator(item) and name_of_op(item.target) in {*SCRATCH, *KERNEL_COPIES}
    call = (item.target, *map_arg((item.args, item.kwargs), value_of)) if has_formula else ()
    return _lone_node, (item.name, item.op == "placeholder", meta, *call)


def _lone_node(
    name: str, is_input: bool, meta: dict[str, Any], target: Any = id, *call: Any
) -> Node:
    graph = Graph()
    node = graph.placeholder(name) if is_input else graph.call_function(target)
    node.args, node.kwargs = call or ((), {})  # Making a call with a symbolic size would warn.
    node.meta = meta
    return node
