"""Keeping a copied view an alias of its base when both leave a compiled graph."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from ...analysis.nodes import example_sizes, outputs, torch_name, value_of
from ...analysis.saved import is_view
from ...analysis.strides import forbids_complex_view, forbids_view, inverse_order
from ...errors import UnsafeRewriteError
from ..builder import Builder, erase_unused, evaluate
from .tracing import META_KEY, is_traced_copy

aten = torch.ops.aten

MOST_LAYOUTS_TRIED = 720


def restore_aliases(graph: Graph, num_outputs: int | None, remark: Callable[..., None]) -> bool:
    """Return such views from a base that is laid out to allow them, or refuse."""
    results = outputs(graph)
    families: dict[Node, dict[int, list[Node]]] = defaultdict(dict)
    for index, result in enumerate(results[:num_outputs]):
        if isinstance(result, Node):
            root, *steps = _view_chain(result)
            families[root][index] = steps
    replaced = []
    for root, chains in families.items():
        copies = [step for steps in chains.values() for step in steps if is_traced_copy(step)]
        is_input = root.op in ("placeholder", "get_attr")
        if not copies or (len(chains) == 1 and not is_input):
            continue
        layouts = () if is_input else _layouts(value_of(root).ndim)
        order = next((o for o in layouts if _allows(root, o, list(chains.values()))), None)
        if order is None:
            raise UnsafeRewriteError(
                f"{copies[0].meta[META_KEY].source}: this view needs a copy, but it leaves the "
                "compiled graph beside its base, so a later write would be lost. "
                "Use .reshape() if the two need not share memory."
            )
        build = Builder(graph.output_node(), origin=root)
        rebuilt = {root: build.call(aten.copy.default, build.empty_like(root, order, root), root)}
        for index, steps in chains.items():
            replaced.append(results[index])
            results[index] = _replay(root, steps, rebuilt)
        remark(copies[0], f"{root.name} is laid out so that its returned view needs no copy")
    if replaced:
        output = graph.output_node()
        output.args = (tuple(results) if isinstance(output.args[0], tuple) else results,)
        erase_unused(*replaced)
    return bool(replaced)


def _view_chain(node: Node) -> list[Node]:
    """The nodes from the memory's owner to `node`, as they were before any copy."""
    chain = [node]
    while is_view(node) or (is_traced_copy(node) and node.meta[META_KEY].stands_for_alias):
        node = node.all_input_nodes[0]
        chain.append(node)
    return chain[::-1]


def _layouts(rank: int) -> Iterator[Sequence[int]]:
    """Orders of dimensions: the two that eager kernels return, and then the rest."""
    yield range(rank)
    if rank > 2:
        yield [0, *range(2, rank), 1]
    yield from itertools.islice(itertools.permutations(range(rank)), MOST_LAYOUTS_TRIED)


def _allows(root: Node, order: Sequence[int], chains: list[list[Node]]) -> bool:
    def examples(value: Any) -> Any:
        return example_sizes([value])[0]

    size = example_sizes(value_of(root).shape)
    start = torch.empty([size[dim] for dim in order], dtype=value_of(root).dtype, device="meta")
    for steps in chains:
        value = start.permute(inverse_order(order))
        for step in itertools.filterfalse(is_traced_copy, steps):
            rest = torch.fx.map_arg(step.args[1:], lambda node: examples(value_of(node)))
            if _fails(torch_name(step), value, rest):
                return False
            assert callable(step.target)
            value = evaluate(step.target, (value, *rest), step.kwargs)
    return True


def _fails(name: str | None, value: torch.Tensor, rest: Sequence[Any]) -> bool:
    if name in ("view", "_unsafe_view", "reshape") and isinstance(rest[0], Sequence):
        return forbids_view(value, rest[0])
    if name == "view_as_complex":
        return forbids_complex_view(value)
    # What these two read depends on the layout.
    return name in ("as_strided", "view")


def _replay(root: Node, steps: list[Node], rebuilt: dict[Node, Node]) -> Node:
    node = rebuilt[root]
    for step in itertools.filterfalse(is_traced_copy, steps):
        if step not in rebuilt:
            assert callable(step.target)
            build = Builder(root.graph.output_node(), origin=step)
            rebuilt[step] = build.call(step.target, node, *step.args[1:], **step.kwargs)
        node = rebuilt[step]
    return node
