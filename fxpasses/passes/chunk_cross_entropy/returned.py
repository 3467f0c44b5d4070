"""Logits that are returned beside their loss."""

import operator

import torch
from torch.fx import Graph, GraphModule, Node

from ... import _torch
from ...graph.builder import Builder, reroute
from ...graph.effects import effects_of
from ...graph.nodes import data_users, outputs, tensor_of, torch_name, value_of
from ...graph.storage import storages_of
from ...memory.handover import COSTLY
from ...memory.ownership import may_cast_again
from ...pipeline import TracedContext, TracedPass
from ...runtime.returned_logits import ReturnedLogits
from .heads import wide_from, widens

ELEMENTWISE = {"add", "sub", "mul", "div", "tanh", "float", "to", "contiguous"}
OPERATORS = {operator.add, operator.sub, operator.mul, operator.truediv}


class DetachReturnedLogits(TracedPass):
    """Return logits without a gradient, and give them one outside the graph.

    Otherwise backward would be handed as many zeros whenever only the loss is used. It goes with
    `ChunkCrossEntropy`, and takes `linear` layers followed by sums, scales, casts and a soft cap.
    """

    def applies(self, graph_module: GraphModule, context: TracedContext) -> bool:
        return context.compiler is not None and graph_module is context.root

    def run(self, graph_module: GraphModule, context: TracedContext) -> bool:
        graph, modified = graph_module.graph, False
        for logits in dict.fromkeys(filter(_has_gradient, outputs(graph))):
            chain = _chain_to_heads(logits)
            if chain and _feeds_loss(chain) and _can_repeat(chain):
                _attach_outside(chain, context)
                modified = context.changed_gradients = True
        return modified


def _has_gradient(node: object) -> bool:
    return getattr(value_of(node), "requires_grad", False)


def _is_head(node: Node) -> bool:
    return torch_name(node) == "linear"


def _chain_to_heads(logits: Node) -> list[Node] | None:
    chain = [logits]
    for node in chain:
        values = [value_of(n) for n in (node, *node.all_input_nodes)]
        if any(
            type(value) is not _torch.FakeTensor or tensor_of(value) is None for value in values
        ):
            return None
        if _is_head(node):
            if node.kwargs or not widens(values[1], values[0]):
                return None
        elif node.target in OPERATORS or torch_name(node) in ELEMENTWISE:
            chain += [n for n in node.all_input_nodes if n not in chain]
        else:
            return None
    return sorted(chain)


def _feeds_loss(chain: list[Node]) -> bool:
    """Whether they are reduced to something with a gradient, and not by a matmul."""
    wide = wide_from(chain[0], set(chain[0].graph.nodes))
    readers = [user for node in wide for user in data_users(node)]
    if any(torch_name(node) in COSTLY or node.target is operator.matmul for node in readers):
        return False
    return any(node not in wide and _has_gradient(node) for node in readers)


def _can_repeat(chain: list[Node]) -> bool:
    """Whether backward may read the weights, and nothing changes the logits."""
    heads, graph = list(filter(_is_head, chain)), chain[0].graph
    for head in heads:
        hidden, weight = head.args[:2]
        assert isinstance(weight, Node)
        if weight.op != "placeholder" or not (_has_gradient(hidden) or len(chain) == 1):
            return False
    written = storages_of(node for step in graph.nodes for node in effects_of(step).written)
    returned = {node for node in outputs(graph) if isinstance(node, Node)} - {chain[-1]}
    is_aliased = not storages_of(returned).isdisjoint(storages_of(chain[-1:]))
    return not is_aliased and written.isdisjoint(storages_of([*chain, *(n.args[1] for n in heads)]))


def _may_read_again(weight: torch.Tensor, dtype: torch.dtype, context: TracedContext) -> bool:
    """Under autocast eager mode keeps the weight's cast, so the weight itself may change."""
    is_excepted = context.has_budget and isinstance(weight, torch.nn.Parameter)
    return weight.dtype == dtype or (is_excepted and may_cast_again(weight))


def _attach_outside(chain: list[Node], context: TracedContext) -> None:
    logits, graph, again = chain[-1], chain[-1].graph, Graph()
    inputs, weights, handed_out = graph.find_nodes(op="placeholder"), list[int](), list[Node]()
    copies: dict[Node, Node] = {}
    casts: dict[int, Node] = {}
    first, second = again.placeholder("weights"), again.placeholder("others")
    for node in chain:
        dtype = value_of(node).dtype
        if _is_head(node):
            args, build = [], Builder(node)
            for index, operand in enumerate(n for n in node.args if isinstance(n, Node)):
                if index == 1:
                    place = first, len(weights)
                    if not _may_read_again(value_of(operand), dtype, context):
                        cast = build.call("to", build.call("detach", operand), dtype)
                        casts[len(weights)] = cast
                    weights.append(inputs.index(operand))
                else:
                    place = second, len(handed_out)
                    handed_out.append(build.call("clone", build.call("to", operand, dtype)))
                args.append(
                    again.call_method("to", (again.call_function(operator.getitem, place), dtype))
                )
            result = again.call_function(torch.nn.functional.linear, tuple(args))
        else:
            result = again.node_copy(node, copies.__getitem__)
            result.meta = {}
        copies[node] = again.call_method("to", (result, dtype))
    again.output(copies[logits])
    output = graph.output_node()
    positions = [i for i, result in enumerate(outputs(graph)) if result is logits]
    reroute([output], logits, Builder(logits.next, origin=logits).call("detach", logits))
    output.args = ((*outputs(graph), *handed_out, *casts.values()),)
    repeat = GraphModule(torch.nn.Module(), again).forward
    context.wrappers.append(ReturnedLogits(repeat, positions, weights, len(handed_out), [*casts]))
