"""One sample's loss and gradients as a graph without writes, which `vmap` can take."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from ... import _torch
from ...graph.nodes import aten, attribute, inputs_of, outputs
from ..batch import Form, Tensors
from ..dry_run import place_of
from ..subject import Subject
from .decompositions import CELL_RULES, batching_decompositions


def trace(
    function: Callable[..., Any], tensors: Tensors, rules: dict[Any, Any] | None = None
) -> GraphModule:
    """The graph of `function(*tensors)`. Nothing is computed.

    Tensors that `function` finds elsewhere become attributes of the result.
    """
    tracer = make_fx(
        lambda *inputs: function(*inputs), rules, tracing_mode="fake", _allow_non_fake_inputs=True
    )
    with _torch.dynamo_config.patch(error_on_nested_fx_trace=False):  # For a compiled model.
        return tracer(*tensors)


def trace_sample(subject: Subject, form: Form, sample: Tensors) -> GraphModule:
    """A graph from `subject.shared` and a batch of one to the loss and the gradients."""
    shared = subject.shared
    inputs = [*shared, *sample]

    def step(*tensors: Tensor) -> tuple[Tensor, ...]:
        own, batch = tensors[: len(subject.tensors)], tensors[len(shared) :]
        return subject.loss_and_gradients(form, own, batch)

    # Fused attention and recurrent kernels would run one sample at a time under `vmap`.
    with sdpa_kernel(SDPBackend.MATH), _torch.tracing.without_fused_recurrence():
        # The cells cannot wait for the second trace: the LSTM's fails on fake tensors with no bias.
        traced = trace(step, inputs, CELL_RULES)
    _read_outside_tensors_from_inputs(traced, subject)
    with _torch.without_autocast():
        graph_module = trace(torch.func.functionalize(traced), inputs, batching_decompositions())
    graph_module.graph.eliminate_dead_code()
    _name_modules(graph_module, subject)
    graph_module.recompile()
    return graph_module


def _read_outside_tensors_from_inputs(graph_module: GraphModule, subject: Subject) -> None:
    """So that a name which is bound to another tensor is followed, without a new graph."""
    graph = graph_module.graph
    placeholders = inputs_of(graph)[len(subject.tensors) :]
    inputs = dict(zip(subject.outside, placeholders, strict=False))
    for node in graph.find_nodes(op="get_attr"):
        value = attribute(graph_module, node.target)
        if not isinstance(value, Tensor):
            continue
        if all(user.target is aten.lift_fresh_copy.default for user in node.users):
            # Its values are part of the dry run, but it may share memory with a NumPy array.
            setattr(graph_module, node.target, value.clone())
        elif place_of(value) in inputs:
            node.replace_all_uses_with(inputs[place_of(value)])
            graph.erase_node(node)
        else:
            raise NotImplementedError("it reads a tensor that a graph cannot follow")
    graph_module.recompile()


def _name_modules(graph_module: GraphModule, subject: Subject) -> None:
    """Attribute each parameter, what is computed from it alone, and its gradient to its module."""
    weights = inputs_of(graph_module.graph)
    gradients = outputs(graph_module.graph)[1:]
    owners: dict[Node, Any] = {}
    for name, weight, gradient in zip(subject.names, weights, gradients, strict=False):
        path = name.rpartition(".")[0]
        owners[weight] = {path: (path, type(subject.model.get_submodule(path)))}
        gradient.meta["nn_module_stack"] = owners[weight]
    for node in graph_module.graph.nodes:
        if node.all_input_nodes and all(operand in owners for operand in node.all_input_nodes):
            owners[node] = owners[node.all_input_nodes[0]]
        if node in owners:
            node.meta["nn_module_stack"] = owners[node]
