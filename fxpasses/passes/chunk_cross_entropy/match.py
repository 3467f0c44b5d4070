"""Finding a linear head under a cross-entropy in Dynamo's graph."""

import inspect
import itertools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from ... import _torch
from ...graph.effects import effects_of
from ...graph.nodes import data_users, example_sizes, nbytes, tensor_of, torch_name, value_of
from ...graph.storage import storage_of
from ...memory.device import constants_for

CASTS = {"float", "double", "to", "type_as", "contiguous"}
RESHAPES = {"view", "reshape", "flatten"}
SWAPS = {"transpose", "permute"}
DEFAULTS_ONLY = {"weight": None, "size_average": None, "reduce": None, "label_smoothing": 0}


class Head(NamedTuple):
    linear: Node
    chain: list[Node]  # From the linear to the input of the loss.
    operands: tuple[Any, Any, Any]  # hidden, weight, and the bias or None
    slices: list[Any]
    loss: Node
    target: Node
    ignore_index: int
    is_mean: bool
    is_shared: bool  # Whether anything but the loss reads the logits.
    returned: Node | None


class Mismatch(NamedTuple):
    reason: str


def match_head(loss: Node) -> Head | Mismatch | None:
    """None if this is no trained linear head, or one that fits in a chunk anyway."""
    bound = inspect.signature(F.cross_entropy).bind(*loss.args, **loss.kwargs)
    bound.apply_defaults()
    call = bound.arguments
    chain = _chain_to_linear(call["input"])
    if chain is None or not _is_differentiated(loss):
        return None
    linear = chain[0]
    given = dict(zip(("input", "weight", "bias"), linear.args, strict=False)) | dict(linear.kwargs)
    operands = given["input"], given["weight"], given.get("bias")
    if nbytes(value_of(linear)) <= constants_for(value_of(linear).device).chunk_bytes:
        return None
    others = [
        (node, user) for node in chain for user in data_users(node) if user not in (*chain, loss)
    ]
    returned = list({node: None for node, user in others if user.op == "output"})
    reason = (
        _unsupported_loss(call)
        or _unsupported_head(chain, operands, loss)
        or _unsupported_sharing(chain, operands, others, returned)
    )
    if reason:
        return Mismatch(reason)
    slices = [node.args[1] for node in chain if node.target is operator.getitem]
    return Head(
        *(linear, chain, operands, slices, loss, call["target"], call["ignore_index"]),
        is_mean=call["reduction"] == "mean",
        is_shared=bool(others),
        returned=next(iter(returned), None),
    )


def _is_differentiated(loss: Node) -> bool:
    """Whether a gradient can come to `loss` from an output."""
    reached = [loss] if _has_gradient(loss) else []
    seen = set(reached)
    for node in reached:
        if any(user.op == "output" for user in node.users):
            return True
        # After a write, later nodes may go on reading the tensor that was written to.
        later = (n for user in node.users for n in (user, *effects_of(user).written))
        reached += [n for n in dict.fromkeys(later) if n not in seen and _has_gradient(n)]
        seen.update(reached)
    return False


def _has_gradient(node: Node) -> bool:
    results = _torch.pytree.tree_leaves(value_of(node))
    return any(getattr(result, "requires_grad", False) for result in results)


def _chain_to_linear(node: Node) -> list[Node] | None:
    chain = [node]
    while torch_name(node) != "linear":
        is_step = node.target is operator.getitem or torch_name(node) in CASTS | RESHAPES | SWAPS
        if not (is_step and node.args and isinstance(node.args[0], Node)):
            return None
        node = node.args[0]
        chain.append(node)
    return chain[::-1] if all(tensor_of(step) is not None for step in chain) else None


def _unsupported_loss(call: dict[str, Any]) -> str | None:
    for name, default in DEFAULTS_ONLY.items():
        if call[name] != default:
            return f"`{name}` is not supported"
    if call["reduction"] not in ("mean", "sum"):
        return 'reduction="none" would need the logits in backward'
    if value_of(call["target"]).dtype != torch.int64 or not isinstance(call["ignore_index"], int):
        return "only int64 classes and a constant `ignore_index` are supported"
    return None


def _unsupported_head(chain: list[Node], operands: tuple[Any, Any, Any], loss: Node) -> str | None:
    linear = chain[0]
    values = [value_of(node) for node in (linear, *operands) if node is not None]
    logits, hidden, weight, *bias = values
    if any(type(value) is not _torch.FakeTensor for value in values):
        return "an operand is a tensor subclass"
    if hidden.ndim < 2 or weight.ndim != 2 or any(b.shape != weight.shape[:1] for b in bias):
        return "the head is no matrix with a bias for each class"
    if not _keeps_rows(chain):
        return "an operation between the head and the loss mixes classes or rows"
    nodes = list(linear.graph.nodes)
    if _is_written(operands, nodes[nodes.index(linear) : nodes.index(loss)]):
        return "an operand of the head is written to before the loss"
    if _is_written(chain, nodes):
        return "the logits are written to"
    # The weight's gradient is summed in at least float32, and is then held in the logits' place.
    rows, width = logits.numel() // logits.size(-1), hidden.size(-1)
    rows, width = example_sizes([rows, width])
    holds_gradient = weight.requires_grad and logits.dtype != torch.float16
    if holds_gradient and rows <= width:
        return "the weight's gradient would take as much memory as the logits"
    return None


def _keeps_rows(chain: list[Node]) -> bool:
    """Whether the loss sees whole rows of logits in their order, and with all their bits."""
    logits, was_reshaped = value_of(chain[0]), False
    for source, step in itertools.pairwise(chain):
        before, after = value_of(source), value_of(step)
        if after.device != logits.device or after.dtype != torch.promote_types(
            before.dtype, after.dtype
        ):
            return False
        if torch_name(step) in SWAPS:
            return step is chain[-1] and _moves_classes_to_second(step, before.ndim)
        if step.target is operator.getitem and (
            was_reshaped or not _slices_rows(step.args[1], before.ndim)
        ):
            return False
        was_reshaped = was_reshaped or torch_name(step) in RESHAPES
        if not after.ndim or not _torch.statically_known_true(after.size(-1) == logits.size(-1)):
            return False
    return value_of(chain[-1]).ndim == 2


def _slices_rows(index: Any, rank: int) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    if not all(isinstance(part, slice) or part is Ellipsis for part in parts):
        return False
    reaches_classes = len(parts) == rank or Ellipsis in parts
    return not reaches_classes or parts[-1] in (Ellipsis, slice(None))


def _moves_classes_to_second(step: Node, rank: int) -> bool:
    probe = torch.empty(tuple(range(2, rank + 2)), device="meta")
    if len(step.all_input_nodes) > 1:
        return False
    moved = getattr(probe, str(torch_name(step)))(*step.args[1:], **step.kwargs)
    return moved.shape == probe.movedim(-1, 1).shape


def _is_written(nodes: Iterable[Node | None], by: Iterable[Node]) -> bool:
    """Whether one of `by` may write to the memory of `nodes`, through any alias."""

    def storages(nodes: Iterable[Node | None]) -> set[Any]:
        tensors = _torch.pytree.tree_leaves([value_of(node) for node in nodes])
        plain = (tensor_of(t) for t in tensors if type(t) is _torch.FakeTensor)
        return {storage_of(tensor) for tensor in plain if tensor is not None}

    return not storages(nodes).isdisjoint(storages(n for w in by for n in effects_of(w).written))


def _unsupported_sharing(
    chain: list[Node],
    operands: tuple[Any, Any, Any],
    others: list[tuple[Node, Node]],
    returned: list[Node],
) -> str | None:
    for _, user in others:
        # An assignment has no value, but carries the logits' gradient all the same.
        if user.op != "output" and (_has_gradient(user) or effects_of(user).written):
            return f"the logits also feed {user.name}"
    if not returned:
        return None
    steps = chain[1 : chain.index(returned[0]) + 1]
    if len(returned) > 1 or any(torch_name(step) not in CASTS for step in steps):
        return "a view of the logits is returned"
    if any(node is not None and node.op != "placeholder" for node in operands[1:]):
        return "the logits are returned, and the head's weight is computed in the graph"
    # Their gradient would be taken from the weight as it is by then.
    weight, logits = value_of(operands[1]), value_of(chain[0])
    if _is_written(operands[1:2], chain[0].graph.nodes):
        return "the logits are returned, and the head's weight is written to"
    if weight.dtype != logits.dtype and not isinstance(weight, torch.nn.Parameter):
        return "the logits are returned, and the head's weight is cast but is no parameter"
    return None
