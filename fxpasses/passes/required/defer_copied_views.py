"""What a compiled graph must leave to eager mode, where `safe_views` keeps copies in step."""

import itertools
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ... import _torch
from ...graph.nodes import calls_of, inputs_of, outputs
from ...graph.storage import storages_of
from ...graph.strides import is_forbidden
from ...graph.values import value_of
from ..infra import Pass, context_of


class DeferCopiedViews(Pass):
    """Make each returned view of an input that needs a copy after the compiled graph has run.

    It declines in a graph that changes the grad mode, which a replayed view would not know.
    """

    def rewrite(self, graph_module: GraphModule) -> bool:
        context, graph = context_of(graph_module), graph_module.graph
        if graph_module is not context.root or not any(map(is_forbidden, graph.nodes)):
            return False
        results = outputs(graph)
        chains = {node: _alias_chain(node) for node in results if isinstance(node, Node)}
        of_inputs = (each for each in chains.items() if each[1][0].op == "placeholder")
        deferred = {node: chain for node, chain in of_inputs if any(map(is_forbidden, chain))}
        may_defer = not calls_of(graph, _torch.set_grad_enabled)
        for node in deferred:
            made = "this view of an input needs a copy, so it is made after the graph"
            self.remark(node, made if may_defer else "the grad mode changes", applied=may_defer)
        if not (deferred and may_defer):
            return False
        steps = dict.fromkeys(step for chain in deferred.values() for step in chain[1:])
        lengths = (n for step in steps for n in step.all_input_nodes[1:] if n.op != "placeholder")
        kept = list(dict.fromkeys([*(node for node in results if node not in deferred), *lengths]))
        epilogue = _epilogue(graph, kept, list(deferred.values()), results)
        graph.output_node().args = (tuple(kept),)
        context.wrappers.append(lambda compiled: lambda *args: epilogue(*args, *compiled(*args)))
        return True


def _alias_chain(node: Node) -> list[Node]:
    chain = [node]
    while node.all_input_nodes and (is_forbidden(node) or _aliases(node, node.all_input_nodes[0])):
        node = node.all_input_nodes[0]
        chain.append(node)
    return chain[::-1]


def _aliases(node: Node, source: Node) -> bool:
    return not storages_of([node]).isdisjoint(storages_of([source]))


def _epilogue(
    graph: Graph, kept: list[Any], chains: list[list[Node]], results: list[Any]
) -> GraphModule:
    """A graph from the old graph's inputs and `kept` to its `results`."""
    new = Graph()
    given = [*inputs_of(graph), *kept]
    env = {node: new.placeholder(f"value_{i}") for i, node in enumerate(given)}
    for chain in chains:
        for source, step in itertools.pairwise(chain):
            if value_of(step) is value_of(source):  # An in-place operator; it has already run.
                env[step] = env[source]
            elif step not in env:
                env[step] = new.node_copy(step, env.__getitem__)
    new.output(tuple(env[node] for node in results))
    return GraphModule(torch.nn.Module(), new)
