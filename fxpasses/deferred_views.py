"""What a compiled graph must leave to eager mode, where `safe_views` keeps copies in step."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from . import _torch
from .analysis.effects import effects_of
from .analysis.nodes import outputs, tensor_of, value_of
from .analysis.saved import storage_of
from .analysis.views import is_forbidden
from .linked_copies import any_linked

Function = Callable[..., Any]


def defer_copied_input_views(graph_module: GraphModule) -> Callable[[Function], Function]:
    """Drop from Dynamo's graph the returned views of inputs that need a copy.

    Returns a wrapper for the compiled graph that makes those views after it has run.
    """
    graph = graph_module.graph
    results = outputs(graph) if any(map(is_forbidden, graph.nodes)) else []
    chains = {node: _alias_chain(node) for node in results if isinstance(node, Node)}
    deferred = {
        node: chain
        for node, chain in chains.items()
        if chain[0].op == "placeholder" and any(map(is_forbidden, chain))
    }
    # A replayed view would not know the grad mode that it was made in.
    if not deferred or graph.find_nodes(op="call_function", target=_torch.set_grad_enabled):
        return lambda compiled: compiled
    steps = dict.fromkeys(step for chain in deferred.values() for step in chain[1:])
    lengths = (n for step in steps for n in step.all_input_nodes[1:] if n.op != "placeholder")
    kept = list(dict.fromkeys([*(node for node in results if node not in deferred), *lengths]))
    epilogue = _epilogue(graph, kept, list(deferred.values()), results)
    graph.output_node().args = (tuple(kept),)
    graph_module.recompile()
    return lambda compiled: lambda *args: epilogue(*args, *compiled(*args))


def eager_for_linked_inputs(graph_module: GraphModule, compiled: Function) -> Function:
    """A graph that writes runs uncompiled whenever an input is a copied view or its base."""
    if not any(effects_of(node).written for node in graph_module.graph.nodes):
        return compiled

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        return (graph_module if any_linked(args) else compiled)(*args)

    return run


def _alias_chain(node: Node) -> list[Node]:
    chain = [node]
    while node.all_input_nodes and (is_forbidden(node) or _aliases(node, node.all_input_nodes[0])):
        node = node.all_input_nodes[0]
        chain.append(node)
    return chain[::-1]


def _aliases(node: Node, source: Node) -> bool:
    def storages(of: Node) -> set[Any]:
        leaves = _torch.pytree.tree_leaves(value_of(of))
        return {storage_of(leaf) for leaf in leaves if tensor_of(leaf) is not None}

    return not storages(node).isdisjoint(storages(source))


def _epilogue(
    graph: Graph, kept: list[Any], chains: list[list[Node]], results: list[Any]
) -> GraphModule:
    """A graph from the old graph's inputs and `kept` to its `results`."""
    new = Graph()
    given = [*graph.find_nodes(op="placeholder"), *kept]
    env = {node: new.placeholder(f"value_{i}") for i, node in enumerate(given)}
    for chain in chains:
        for source, step in itertools.pairwise(chain):
            if value_of(step) is value_of(source):  # An in-place operator; it has already run.
                env[step] = env[source]
            elif step not in env:
                env[step] = new.node_copy(step, env.__getitem__)
    new.output(tuple(env[node] for node in results))
    return GraphModule(torch.nn.Module(), new)
