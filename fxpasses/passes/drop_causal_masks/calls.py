"""Finding attention in Dynamo's graph, as a call of the fused function or written out."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...graph.nodes import reachable
from ...graph.values import has_shape, shape_of, tensor_of, value_of
from ...ops.registry import MATMULS, PRODUCTS, Group, op_name
from .expression import is_matrix

SDPA = torch.nn.functional.scaled_dot_product_attention
PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
CASTING = Group("to type_as float contiguous")


class AttentionCall(NamedTuple):
    node: Node  # That which has its result.
    query: Node
    key: Node
    value: Node
    mask: Node
    scale: float | None
    sinks: Node | None = None
    has_dropout: bool = False


def fused_call(node: Node) -> AttentionCall | None:
    call: dict[str, Any] = dict(zip(PARAMETERS, node.args, strict=False)) | node.kwargs
    if node.target is not SDPA or call.get("is_causal") or not is_matrix(call.get("attn_mask")):
        return None
    # A float that varies has been fixed by now, since the function takes a plain one.
    scale, dropout = (value_of(call.get(name)) for name in ("scale", "dropout_p"))
    operands = (call[name] for name in PARAMETERS[:4])
    return AttentionCall(node, *operands, scale and float(scale), None, bool(dropout))  # type: ignore[call-arg]


def call_with_sinks(node: Node) -> AttentionCall | None:
    """`softmax(cat([query @ key.mT * scale + mask, sinks]))[..., :-1] @ value`.

    Without a sink, a row that the mask lowers throughout would have another gradient when fused.
    """
    try:
        return _Chain(node).call() if op_name(node) == "matmul" else None
    except _Unlike:
        return None


class _Unlike(Exception):
    """The steps are not those of attention with sinks."""


def _require(condition: object) -> None:
    if not condition:
        raise _Unlike


class _Chain:
    """It walks from the last matmul back to the first."""

    def __init__(self, last: Node) -> None:
        self._last, self._steps = last, list[Node]()

    def call(self) -> AttentionCall:
        weights, value = self._pair(self._last, "matmul")
        softmax, kept = self._pair(weights, "getitem")
        _require(kept == (..., slice(None, -1)))
        logits = self._along_keys(softmax, "softmax")
        if op_name(logits) == "sub":
            logits, most = self._pair(logits, "sub")
            most, index = self._pair(most, "getitem") if _is_part(most) else (most, 0)
            is_own = self._along_keys(most, "max", "amax") is logits and index == 0
            _require(is_own and most.kwargs.get("keepdim"))
        parts = self._along_keys(logits, "cat")
        _require(len(parts) == 2)
        scaled, mask = self._pair(parts[0], "add")
        scores, factor = self._pair(scaled, "mul", "truediv")
        _require(isinstance(value_of(factor), int | float | torch.SymFloat) and value_of(factor))
        scale = float(value_of(factor)) ** (1 if op_name(self._steps[-1]) == "mul" else -1)
        query, turned = self._pair(scores, "matmul")
        key, *dims = self._step(turned, "transpose").args
        _require(dims in ([2, 3], [3, 2], [-1, -2], [-2, -1]))
        _require(is_matrix(mask) and value_of(mask).is_floating_point())
        _require(has_shape(parts[1], [*shape_of(query)[:3], 1]))
        _require(all(user in self._steps for step in self._steps[1:] for user in step.users))
        return AttentionCall(self._last, query, key, value, mask, scale, parts[1])

    def _step(self, given: object, *names: str) -> Any:
        """The call that has made `given`, which must have one of these names."""
        while isinstance(given, Node) and given.args and _changes_nothing(given):
            self._steps.append(given)
            given = given.args[0]
        if not (isinstance(given, Node) and given.args and op_name(given) in names):
            raise _Unlike
        self._steps.append(given)
        return given

    def _pair(self, given: object, *names: str) -> Any:
        step = self._step(given, *names)
        _require(len(step.args) == 2 and not step.kwargs)
        return step.args

    def _along_keys(self, given: object, *names: str) -> Any:
        step = self._step(given, *names)
        _require(step.kwargs.get("dim", step.args[1] if step.args[1:] else None) in (-1, 3))
        return step.args[0]


def _is_part(value: object) -> bool:
    return isinstance(value, Node) and value.target is operator.getitem


def _changes_nothing(node: Node) -> bool:
    """But for rounding."""
    if op_name(node) == "dropout":
        given = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
        return not (value_of(given.get("p", 1)) and given.get("training", True))
    return node in CASTING and value_of(node).is_floating_point() and value_of(node).itemsize > 1


def before_repeating(heads: Node) -> Node | None:
    """If each head is there several times in a row: the tensor that has them once."""
    source: Any = heads.args[0] if heads.args else None
    if op_name(heads) == "repeat_interleave":
        given = dict(zip(("input", "repeats", "dim"), heads.args, strict=False)) | heads.kwargs
        return (
            source
            if isinstance(given.get("repeats"), int) and given.get("dim") in (1, -3)
            else None
        )
    if op_name(heads) not in ("reshape", "flatten") or op_name(source) != "expand":
        return None
    base, (samples, _, *rest) = source.args[0], shape_of(heads)
    shape = shape_of(source)
    is_merged = len(shape) == 5 and has_shape(source, [samples, *shape[1:3], *rest])
    return base if is_merged and has_shape(base, [*shape[:2], 1, *rest]) else None


def masks_of_scores(node: Node) -> list[Node]:
    """The operands with which `node` masks a batched matmul's result on its way to a softmax."""
    if op_name(node) not in ("add", "masked_fill", "where") or not _is_of_heads(node):
        return []

    def sources(step: Node) -> list[Node]:
        return [] if step in MATMULS else [n for n in step.all_input_nodes if has_shape(n, shape)]

    def is_scores(operand: Node) -> bool:
        steps = reachable([operand], sources) if has_shape(operand, shape) else []
        return any(op_name(step) in ("matmul", "einsum") for step in steps)

    shape, matrices = shape_of(node), list(filter(is_matrix, node.all_input_nodes))
    others = [operand for operand in matrices if not is_scores(operand)]
    if len(others) == len(matrices):
        return []
    later = reachable(
        [node], lambda step: (n for n in step.users if _is_of_heads(n) and n not in PRODUCTS)
    )
    return others if any(op_name(step) == "softmax" for step in later) else []


def _is_of_heads(node: Node) -> bool:
    return tensor_of(node) is not None and value_of(node).ndim == 4
