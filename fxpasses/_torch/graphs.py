"""Copying graphs and exported programs."""

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from .symbols import load


def copy_graph_module(graph_module: GraphModule) -> GraphModule:
    """A copy with graphs of its own, nested ones too, that shares weights and other modules."""
    graph = torch.fx.Graph()
    copies: dict[Node, Node] = {}
    for node in graph_module.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        # A graph renames nodes that shadow builtins, but an export signature has the old names.
        copies[node].name = node.name
        if hasattr(node, "_dynamo_source"):
            vars(copies[node])["_dynamo_source"] = node._dynamo_source
    graph._codegen = graph_module.graph._codegen
    # Generating a large graph's Python is slow, and a lazy module does so only if it is run.
    is_lazy = isinstance(graph_module, load("LazyGraphModule"))
    kind = load("LazyGraphModule") if is_lazy else GraphModule
    result = kind(torch.nn.Module(), torch.fx.Graph(), type(graph_module).__name__)
    for name, value in vars(graph_module).items():
        if name not in ("_graph", "_code", "forward") and not name.startswith("_lineno"):
            vars(result)[name] = value.copy() if isinstance(value, dict | set | list) else value
    for name, child in graph_module.named_children():
        if isinstance(child, GraphModule):
            setattr(result, name, copy_graph_module(child))
    result.graph = graph
    return result


def part_of(whole: GraphModule, graph: torch.fx.Graph) -> GraphModule:
    """`graph` as a module that AOTAutograd takes for one of Dynamo's, as it takes `whole`."""
    part = load("LazyGraphModule")(whole, graph)
    part.meta = dict(whole.meta)
    for name in ("_param_name_to_source", "_source_to_user_stacks", "compile_subgraph_reason"):
        vars(part).update({name: vars(whole)[name]} if name in vars(whole) else {})
    return part


def copy_input(node: Node, graph: torch.fx.Graph) -> Node:
    copy = graph.node_copy(node)
    vars(copy)["_dynamo_source"] = getattr(node, "_dynamo_source", None)
    return copy


def add_input(graph: torch.fx.Graph, name: str, example: Any) -> Node:
    """A last input of one of Dynamo's graphs."""
    first_step = next(node for node in graph.nodes if node.op != "placeholder")
    with graph.inserting_before(first_step):
        node = graph.placeholder(name)
    node.meta["example_value"], vars(node)["_dynamo_source"] = example, None
    return node


def replace_graph(program: torch.export.ExportedProgram, graph_module: GraphModule) -> Any:
    """A program like `program`, with `graph_module`, whose inputs and outputs may be renamed."""
    result = PassResult(graph_module, True)
    # The pass manager inside recompiles the module it is given, so it gets one of ours.
    shell = program._update(copy_graph_module(program.graph_module), program.graph_signature)
    return shell._transform_do_not_use(lambda _: result)
