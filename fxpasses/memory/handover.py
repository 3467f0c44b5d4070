"""The peak of a step whose segments hand their gradients over, judged from Dynamo's graph.

Cuts are chosen before anything is traced, so this is the model's coarsest form: a step holds the
results of its costly operators, and the weights' gradients that are not yet in `.grad`.
"""

import bisect
import itertools
import operator
from collections.abc import Iterable, Sequence

from torch.fx import GraphModule, Node

from .. import _torch
from ..graph.nodes import nbytes, tensor_of, torch_name, value_of
from ..graph.segments import steps_of
from ..graph.storage import tensors_in

COSTLY = {
    *("linear", "bilinear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "embedding"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("scaled_dot_product_attention", "multi_head_attention_forward"),
}
# Their backward reads no operand that takes a gradient.
LINEAR = {
    *("add", "add_", "sub", "dropout", "to", "type_as", "float", "contiguous", "clone"),
    *("view", "reshape", "flatten", "transpose", "permute", "squeeze", "unsqueeze"),
}
PYTHON_LINEAR = {operator.add, operator.iadd, operator.sub, operator.getitem}


class Handover:
    """Steps and cuts go by their positions."""

    def __init__(self, steps: Sequence[Node]) -> None:
        self.held = [0, *itertools.accumulate(made_by([node]) for node in steps)]
        # Where the weight is frozen, backward may need no more than a mask.
        trained = (step for step in steps if any(map(_is_trained_weight, step.all_input_nodes)))
        self.surely_held = made_by(trained)
        uses: dict[Node, list[int]] = {}
        for position, step in enumerate(steps):
            if any(tensor.requires_grad for tensor in tensors_in([step])):
                for node in filter(_is_trained_weight, step.all_input_nodes):
                    uses.setdefault(node, []).append(position)
        # A gradient exists from the backward of its last use, and is whole after that of its first.
        self.weights = [(found, bytes_of(node)) for node, found in uses.items()]

    def gradient_bytes(self, start: int, stop: int) -> int:
        return sum(size for uses, size in self.weights if start <= uses[0] < stop)

    def summed_twice(self, start: int, stop: int) -> int:
        """What cutting these steps off adds to the gradients of weights that others use too.

        Autograd holds all their parts beside the totals. A whole graph adds them one by one.
        """
        sizes = [
            size
            for uses, size in self.weights
            if 0 < sum(start <= use < stop for use in uses) < len(uses)
        ]
        return sum(sizes) - max(sizes, default=0)

    def live(self, cuts: Sequence[int]) -> list[int]:
        """The bytes during each step's backward, when gradients accumulate. `cuts` are sorted."""
        starts, changes = [0, *cuts], [0] * len(self.held)
        for uses, size in self.weights:
            changes[starts[bisect.bisect_right(starts, uses[0]) - 1]] += size
            changes[uses[-1] + 1] -= size
        return list(map(operator.add, self.held[1:], itertools.accumulate(changes)))


def inner_steps(node: Node, owner: GraphModule) -> list[Node]:
    """Those of a checkpoint, or of another operator that calls a graph."""
    attributes = (n.target for n in node.all_input_nodes if n.op == "get_attr")
    bodies = (_torch.graphs.attribute(owner, target) for target in attributes)
    return [n for body in bodies if isinstance(body, GraphModule) for n in steps_of(body.graph)]


def made_by(steps: Iterable[Node]) -> int:
    return sum(bytes_of(node) for node in steps if _is_costly(node))


def bytes_of(node: Node) -> int:
    tensors = map(tensor_of, tensors_in([node]))
    return sum(nbytes(tensor) for tensor in tensors if tensor is not None)


def is_saved_anyway(node: Node) -> bool:
    """Whether `node` stands for a costly result that nothing else has saved.

    Backward could rebuild any other value, which it cannot do across a cut.
    """
    pending = [node]
    for step in pending:
        if _is_costly(step):
            return True
        if _is_linear(step):
            pending += [operand for operand in step.all_input_nodes if len(operand.users) == 1]
    return False


def _is_linear(node: Node) -> bool:
    name = torch_name(node)
    trained = [n for n in node.all_input_nodes if getattr(value_of(n), "requires_grad", False)]
    if name == "batch_norm":
        return node.args[5:6] == (False,) and len(trained) == 1
    is_scaled = name in ("mul", "div") or node.target in (operator.mul, operator.truediv)
    return name in LINEAR or node.target in PYTHON_LINEAR or (is_scaled and len(trained) == 1)


def _is_costly(node: Node) -> bool:
    is_opaque = isinstance(node.target, _torch.HigherOrderOperator) or (
        isinstance(node.target, _torch.OpOverload | _torch.OpOverloadPacket)
        and torch_name(node) is None
    )
    return is_opaque or node.target is operator.matmul or torch_name(node) in COSTLY


def _is_trained_weight(node: Node) -> bool:
    return _torch.dynamo.is_weight(node) and getattr(value_of(node), "requires_grad", False)
