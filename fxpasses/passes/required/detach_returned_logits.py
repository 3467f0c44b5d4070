"""Logits that are returned beside their loss."""

import operator

import torch
from torch.fx import Graph, GraphModule, Node

from ... import _torch
from ...graph.builder import Builder, reroute
from ...graph.nodes import inputs_of, outputs, torch_name
from ...graph.storage import storages_of
from ...graph.values import nbytes, requires_grad, tensor_nodes, tensor_of, value_of
from ...ops.effects import written_storages
from ...ops.heads import find_heads, widens
from ...ops.registry import op_name
from ...runtime.returned_logits import ReturnedLogits
from ..infra import Context, Pass, context_of

ELEMENTWISE = {"add", "sub", "mul", "div", "truediv", "tanh", "float", "to", "contiguous"}


class DetachReturnedLogits(Pass):
    """Return logits without a gradient, and give them one outside the graph.

    Otherwise backward would be handed as many zeros whenever only the loss is used. It goes with
    `ChunkCrossEntropy`, and takes `linear` layers followed by sums, scales, casts and a soft cap.
    """

    def rewrite(self, graph_module: GraphModule) -> bool:
        context = context_of(graph_module)
        if graph_module is not context.root:
            return False
        graph, modified = graph_module.graph, False
        heads = find_heads(set(graph.nodes))
        with_loss = {head.node for head in heads if any(map(requires_grad, head.readers))}
        for logits in dict.fromkeys(filter(requires_grad, tensor_nodes(outputs(graph)))):
            chain = _chain_to_heads(logits)
            if chain and chain[0] in with_loss and _can_recompute(chain):
                _attach_outside(chain, context)
                modified = context.changed_gradients = True
        return modified


def _chain_to_heads(logits: Node) -> list[Node] | None:
    chain = [logits]
    for node in chain:
        values = [value_of(n) for n in (node, *node.all_input_nodes)]
        if any(type(each) is not _torch.FakeTensor or tensor_of(each) is None for each in values):
            return None
        if torch_name(node) == "linear":
            if node.kwargs or not widens(node):
                return None
        elif op_name(node) in ELEMENTWISE:
            chain += [n for n in node.all_input_nodes if n not in chain]
        else:
            return None
    return sorted(chain)


def _can_recompute(chain: list[Node]) -> bool:
    """Whether backward may read the weights, and nothing changes the logits."""
    heads, graph = [node for node in chain if torch_name(node) == "linear"], chain[0].graph
    for head in heads:
        hidden, weight = head.args[:2]
        assert isinstance(weight, Node)
        if weight.op != "placeholder" or not (requires_grad(hidden) or len(chain) == 1):
            return False
    written = written_storages(graph.nodes)
    returned = {node for node in outputs(graph) if isinstance(node, Node)} - {chain[-1]}
    is_aliased = not storages_of(returned).isdisjoint(storages_of(chain[-1:]))
    return not is_aliased and written.isdisjoint(storages_of([*chain, *(n.args[1] for n in heads)]))


def _may_read_again(weight: torch.Tensor, dtype: torch.dtype, context: Context) -> bool:
    """Under autocast eager mode keeps the weight's cast, so the weight itself may change."""
    is_large = nbytes(weight) > context.policy.largest_saved_cast_bytes
    return weight.dtype == dtype or (is_large and isinstance(weight, torch.nn.Parameter))


def _attach_outside(chain: list[Node], context: Context) -> None:
    logits, graph, again = chain[-1], chain[-1].graph, Graph()
    inputs, weights, handed_out = inputs_of(graph), list[int](), list[Node]()
    copies: dict[Node, Node] = {}
    casts: dict[int, Node] = {}
    first, second = again.placeholder("weights"), again.placeholder("others")
    for node in chain:
        dtype = value_of(node).dtype
        if torch_name(node) == "linear":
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
                given = again.call_function(operator.getitem, place)
                args.append(again.call_method("to", (given, dtype)))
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
    recompute = GraphModule(torch.nn.Module(), again).forward
    context.wrappers.append(
        ReturnedLogits(recompute, positions, weights, len(handed_out), [*casts])
    )
