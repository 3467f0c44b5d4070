"""The layout of what leaves a compiled graph, where later code may view it or write to it."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch.fx import Graph, Node, map_arg

from ... import _torch, config
from ...errors import UnsafeRewriteError
from ...graph.builder import Builder, erase_unused, evaluate
from ...graph.meta import TRACED_COPY
from ...graph.nodes import aten, outputs, torch_name
from ...graph.storage import is_view
from ...graph.strides import describe_layout, inverse_order, is_dense_in, memory_order, view_fails
from ...graph.values import example_sizes, tensor_of, value_of
from ..infra import Context
from .tracing import is_traced_copy


def restore_layouts(graph: Graph, context: Context, remark: Callable[..., None]) -> bool:
    """Lay out the outputs' memory so that views of it work, and are views."""
    results = outputs(graph)
    families: dict[Node, dict[int, list[Node]]] = defaultdict(dict)
    for index, result in enumerate(results[: context.num_forward_outputs]):
        if isinstance(result, Node):
            root, *steps = _view_chain(result)
            families[root][index] = steps
    indices = _torch.tracing.user_output_indices(graph) if context.promised_outputs else ()
    promised = {i: context.promised_outputs[k] for i, k in enumerate(indices) if k is not None}
    replacements: dict[int, Node] = {}
    for root, chains in families.items():
        if len(chains) > 1 or root.op in ("placeholder", "get_attr"):
            replacements |= _realias(root, chains, remark)
            continue
        (index,) = chains
        order = _promised_order(tensor_of(results[index]), promised.get(index))
        if order is not None:
            layout = describe_layout(value_of(results[index]))
            remark(results[index], f"copied: eager mode would not return {layout}")
            replacements[index] = _laid_out(results[index], order)
    if replacements:
        output = graph.output_node()
        mended = [replacements.get(index, result) for index, result in enumerate(results)]
        output.args = (tuple(mended) if isinstance(output.args[0], tuple) else mended,)
        erase_unused(*(results[index] for index in replacements))
    return bool(replacements)


def _promised_order(actual: torch.Tensor | None, promised: torch.Tensor | None) -> list[int] | None:
    """Dynamo's order of dimensions, if a decomposition has strayed from it."""
    if actual is None or promised is None or actual.ndim != promised.ndim:
        return None
    order = memory_order(promised)
    return order if is_dense_in(promised, order) and not is_dense_in(actual, order) else None


def _laid_out(node: Node, order: Sequence[int]) -> Node:
    build = Builder(node.graph.output_node(), origin=node)
    return build.call(aten.copy.default, build.empty_like(node, order, node), node)


def _realias(
    root: Node, chains: dict[int, list[Node]], remark: Callable[..., None]
) -> dict[int, Node]:
    """Outputs that share `root` again, in place of those that a copy has cut off from it."""
    copies = [step for steps in chains.values() for step in steps if is_traced_copy(step)]
    if not copies:
        return {}
    layouts = _layouts(value_of(root).ndim) if root.op == "call_function" else ()
    order = next((order for order in layouts if _allows(root, order, chains.values())), None)
    if order is None:
        raise UnsafeRewriteError(
            f"{copies[0].meta[TRACED_COPY].source}: this view needs a copy, but it leaves the "
            "compiled graph beside its base, so a later write would be lost. "
            "Use .reshape() if the two need not share memory."
        )
    remark(copies[0], f"copied: {describe_layout(value_of(root))} forbid a view that is returned")
    rebuilt = {root: _laid_out(root, order)}
    return {index: _replay(root, steps, rebuilt) for index, steps in chains.items()}


def _view_chain(node: Node) -> list[Node]:
    """The nodes from the memory's owner to `node`, as they were before any copy."""
    chain = [node]
    while is_view(node) or (is_traced_copy(node) and node.meta[TRACED_COPY].stands_for_alias):
        node = node.all_input_nodes[0]
        chain.append(node)
    return chain[::-1]


def _layouts(rank: int) -> Iterator[Sequence[int]]:
    """Orders of dimensions: the two that eager kernels return, and then the rest."""
    yield range(rank)
    if rank > 2:
        yield [0, *range(2, rank), 1]
    yield from itertools.islice(itertools.permutations(range(rank)), config.MOST_LAYOUTS_TRIED)


def _allows(root: Node, order: Sequence[int], chains: Iterable[list[Node]]) -> bool:
    size = example_sizes(value_of(root).shape)
    start = torch.empty([size[dim] for dim in order], dtype=value_of(root).dtype, device="meta")
    for steps in chains:
        value = start.permute(inverse_order(order))
        for step in itertools.filterfalse(is_traced_copy, steps):
            rest = map_arg(step.args[1:], lambda n: _torch.sizes.example_size(value_of(n)))
            if view_fails(torch_name(step), value, rest):
                return False
            assert callable(step.target)
            value = evaluate(step.target, (value, *rest), step.kwargs)
    return True


def _replay(root: Node, steps: list[Node], rebuilt: dict[Node, Node]) -> Node:
    node = rebuilt[root]
    for step in itertools.filterfalse(is_traced_copy, steps):
        if step not in rebuilt:
            assert callable(step.target)
            build = Builder(root.graph.output_node(), origin=step)
            rebuilt[step] = build.call(step.target, node, *step.args[1:], **step.kwargs)
        node = rebuilt[step]
    return node
