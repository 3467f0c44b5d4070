"""Making one sample's graph fit for `vmap`, and checking that it is."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ... import _torch
from ...graph.nodes import aten, inputs_of, is_operator, reachable
from ...graph.values import tensor_nodes, tensor_of, value_of
from ...ops.registry import RANDOM
from ..batch import Form, Tensors
from ..subject import Subject


def _copy(destination: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(destination.device, destination.dtype).expand_as(destination)


def _slice_scatter(
    base: Tensor,
    source: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor:
    start, end, step = slice(start, end, step).indices(base.size(dim))
    return base.slice_scatter(source, dim, start, max(start, end), step)


def _channels_last(image: Tensor) -> Tensor:
    return image.movedim(1, -1).contiguous().movedim(-1, 1) if image.ndim == 4 else image


def _convolution(image: Tensor, *rest: Any) -> Tensor:
    return aten.convolution.default(_channels_last(image), *rest)


def _convolution_backward(gradient: Tensor, *rest: Any) -> Any:
    return aten.convolution_backward.default(_channels_last(gradient), *rest)


REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    # A view that one sample's strides allow, a batch's may not.
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.copy.default: _copy,  # It has no batching rule.
    aten.slice_scatter.default: _slice_scatter,  # Its rule needs bounds inside the tensor.
    # Inductor runs these channels-last, but lays out the tensors between them as they were traced.
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
}


def make_batchable(graph_module: GraphModule) -> None:
    graph = graph_module.graph
    for node in list(graph.nodes):
        node.target = REPLACEMENTS.get(node.target, node.target)
        if _is_looped(node) or (is_operator(node) and "as_strided" in str(node.target)):
            # A call of `contiguous` that did nothing is in no trace, but a kernel may need it.
            for operand in tensor_nodes(node.all_input_nodes):
                if value_of(operand).is_contiguous():
                    with graph.inserting_before(node):
                        dense = graph.call_method("contiguous", (operand,))
                    node.replace_input_with(operand, dense)
    graph_module.recompile()


def looped_nodes(graph_module: GraphModule, shared: int) -> list[Node]:
    """The calls that `vmap` makes once a sample. The first `shared` inputs do not vary."""
    graph = graph_module.graph
    starts = (*inputs_of(graph)[shared:], *(node for node in graph.nodes if node in RANDOM))
    varying = reachable((user for node in starts for user in node.users), lambda node: node.users)
    return sorted(filter(_is_looped, varying))


def _is_looped(node: Node) -> bool:
    return is_operator(node) and not _torch.operators.has_batching_rule(node.target)


def over_samples(graph_module: GraphModule, shared: Tensors, chunk: Tensors) -> tuple[Tensor, ...]:
    """Run the graph on each sample as a batch of one."""
    in_dims = (None,) * len(shared) + (0,) * len(chunk)
    mapped = torch.vmap(graph_module, in_dims, randomness="different")
    return mapped(*shared, *(tensor.unsqueeze(1) for tensor in chunk))


def agrees_with_autograd(
    graph_module: GraphModule, subject: Subject, form: Form, chunk: Tensors
) -> bool:
    """A guard against wrong batching rules. Random graphs cannot be compared, and pass."""
    nodes = graph_module.graph.nodes
    if any(node in RANDOM for node in nodes):
        return True
    _, *expected = subject.loss_and_gradients(form, subject.tensors, [t[-1:] for t in chunk])
    with torch.no_grad(), _torch.without_autocast():
        _, *found = over_samples(graph_module, subject.shared, [t[-2:] for t in chunk])
    error = _norm([ours[-1] - theirs for ours, theirs in zip(found, expected, strict=True)])
    tensors = (tensor for tensor in map(tensor_of, nodes) if tensor is not None)
    eps = max(torch.finfo(t.dtype).eps for t in tensors if t.is_floating_point() or t.is_complex())
    # The cube root leaves room for TF32, and for a model that magnifies rounding.
    return not error > eps ** (1 / 3) * _norm(expected)


def _norm(tensors: Tensors) -> float:
    return sum(tensor.abs().float().square().sum().item() for tensor in tensors) ** 0.5
