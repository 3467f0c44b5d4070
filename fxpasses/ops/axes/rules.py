"""Along which dimensions each operator can run a part at a time.

A rule names the dimensions of the operands and of the result, as an einsum does. A dimension with
no name has to stay whole, and a name that the result lacks is reduced.
"""

import enum
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...graph.describe import operation_name
from ...graph.nodes import arguments, as_tuple, is_mutable, is_operator, maker_of
from ...graph.values import (
    are_equal,
    has_shape,
    shape_of,
    tensor_nodes,
    tensor_of,
    tensors_in,
    value_of,
)
from .. import registry
from ..registry import Group, is_custom, op_name


class Combine(enum.Enum):
    """How the parts' results make the whole, where they do not lie side by side."""

    SUM = enum.auto()
    MEAN = enum.auto()
    MAXIMUM = enum.auto()
    MINIMUM = enum.auto()
    FIRST_MAXIMUM = enum.auto()  # With its index.
    FIRST_MINIMUM = enum.auto()
    PICK = enum.auto()  # The one part that has the element at an index.
    SCATTER = enum.auto()  # Each part adds into the first operand.


class Split(NamedTuple):
    """One way to run an operator in parts. An operand that it does not list is read whole."""

    result: int | None
    operands: Mapping[Node, int]
    combine: Combine | None = None


Names = Sequence[Hashable]
Rule = Callable[[Node, dict[str, Any]], list[Split]]

REDUCED_BY = {
    "sum": Combine.SUM,
    "mean": Combine.MEAN,
    **dict.fromkeys(("amax", "max", "any"), Combine.MAXIMUM),
    **dict.fromkeys(("amin", "min"), Combine.MINIMUM),
    **dict.fromkeys(("argmax", "max.dim"), Combine.FIRST_MAXIMUM),
    **dict.fromkeys(("argmin", "min.dim"), Combine.FIRST_MINIMUM),
}


def splits_of(node: Node) -> list[Split]:
    """They are kept on the node, since many axes are tried for one graph."""
    args, splits = vars(node).get("_fxpasses_splits", (None, []))
    if args is not node.args:
        splits = _splits(node)
        vars(node)["_fxpasses_splits"] = node.args, splits
    return splits


def dimensions_of(node: Node) -> list[int]:
    """Those of its first operand along which `node` works."""
    call, rank = arguments(node), len(shape_of(node.all_input_nodes[0]))
    dims = call.get("dim", call.get("dims"))
    named = range(rank) if dims in (None, []) or not rank else as_tuple(dims)
    return [dim % rank for dim in named]


def _splits(node: Node) -> list[Split]:
    tensors = tensors_in([node, *node.all_input_nodes])
    if not tensors_in([node]) or any(tensor_of(each) is None for each in tensors):
        return []
    if node.target is operator.getitem:
        dims = (split.result for split in splits_of(maker_of(node)))
        return [Split(dim, {maker_of(node): dim}) for dim in dims if dim is not None]
    if not is_operator(node) or is_mutable(node) or node in registry.RANDOM:
        return []
    if is_custom(node) and node in registry.POINTWISE:  # Its kernel may not take a part.
        return []
    rule = next((rule for group, rule in RULES.items() if node in group), None)
    is_on_one_device = len({tensor.device for tensor in tensors if tensor.ndim}) <= 1
    return rule(node, arguments(node)) if rule and is_on_one_device else []


def _named(
    node: Node, result: Names, *operands: tuple[Any, Names], combine: Combine | None = None
) -> list[Split]:
    """Names stand at an operand's last dimensions, and one of size 1 is broadcast."""
    dims: list[tuple[Node, dict[Hashable, int]]] = []
    for operand, names in operands:
        if isinstance(operand, Node) and tensors_in([operand]):
            shape = shape_of(operand)
            pairs = zip(reversed(range(len(shape))), reversed(names), strict=False)
            dims.append((operand, {name: dim for dim, name in pairs if not _is_one(shape[dim])}))
    splits = []
    for name in dict.fromkeys([*result, *(name for _, names in operands for name in names)]):
        found = {operand: own[name] for operand, own in dims if name in own}
        # An operand that is given twice has to be cut alike both times.
        if name is None or any(own.get(name) != found.get(operand) for operand, own in dims):
            continue
        if name in result:
            splits.append(Split(result.index(name), found))
        elif combine and found:
            splits.append(Split(None, found, combine))
    return splits


def _is_one(size: Any) -> bool:
    return size == 1 if isinstance(size, int) else are_equal(size, 1)


def _all(node: Node, but: Sequence[int] = ()) -> list[int | None]:
    return [None if dim in but else dim for dim in range(len(shape_of(node)))]


def _apart_from(node: Node, dims: Sequence[int]) -> list[Split]:
    names = _all(node, dims)
    return _named(node, names, *((operand, names) for operand in node.all_input_nodes))


def _permute(node: Node, call: dict[str, Any]) -> list[Split]:
    return _named(node, dimensions_of(node), (call["self"], _all(node)))


def _along(node: Node, call: dict[str, Any]) -> list[Split]:
    """Such as a scan, a sort or a slice. `cat` lets an empty operand have any shape."""
    dims, shape = dimensions_of(node), shape_of(node)
    shapes = [shape_of(operand) for operand in tensor_nodes(node.all_input_nodes)]
    if any(len(each) != len(shape) for each in shapes):
        return []
    differing = (d for each in shapes for d, n in enumerate(each) if not are_equal(n, shape[d]))
    return _apart_from(node, [*dims, *differing])


def _reduction(node: Node, call: dict[str, Any]) -> list[Split]:
    source, dims, name = node.all_input_nodes[0], dimensions_of(node), op_name(node)
    kept = _all(source, dims)
    result = kept if len(shape_of(node)) == len(kept) else [n for n in kept if n is not None]
    combine = REDUCED_BY.get(operation_name(node), REDUCED_BY.get(name))
    if "other" in call or value_of(source).is_complex() or (name[:3] == "arg" and len(dims) > 1):
        return _apart_from(node, []) if "other" in call else []
    return _named(node, result, (source, _all(source)), combine=combine)


def _select_scatter(node: Node, call: dict[str, Any]) -> list[Split]:
    names = _all(node, dimensions_of(node))
    part = [name for name in names if name is not None]
    return _named(node, names, (call["self"], names), (call["src"], part))


def _pad(node: Node, call: dict[str, Any]) -> list[Split]:
    last = len(shape_of(node)) - 1
    return _apart_from(node, [last - i // 2 for i, n in enumerate(call["pad"]) if n != 0])


def _gather(node: Node, call: dict[str, Any]) -> list[Split]:
    source, index, dims = call["self"], call["index"], dimensions_of(node)
    along = (Split(dim, {index: dim}) for dim in dims)
    across = (Split(None, {source: dim}, Combine.PICK) for dim in dims)
    return [*_along(node, call), *along, *across] if source is not index else []


def _scatter(node: Node, call: dict[str, Any]) -> list[Split]:
    splits, given = _along(node, call), [call["index"], call.get("src", call["index"])]
    if op_name(node) == "scatter_add" and has_shape(given[1], shape_of(given[0])):
        dims = dimensions_of(node) if call["self"] not in given else []
        splits += [Split(None, dict.fromkeys(given, dim), Combine.SCATTER) for dim in dims]
    return splits


def _indexed(source: Node, indices: Sequence[Node | None]) -> tuple[Names, Names, Names] | None:
    """The names of the source, of the indices, and of `source[indices]`."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(value_of(index).dtype not in (torch.int32, torch.int64) for index in given.values()):
        return None
    own = _all(source, list(given))
    shared = [("index", dim) for dim in range(max(len(shape_of(n)) for n in given.values()))]
    others = [name for name in own if name is not None]
    place = min(given) if max(given) - min(given) < len(given) else 0
    return own, shared, [*others[:place], *shared, *others[place:]]


def _index(node: Node, call: dict[str, Any]) -> list[Split]:
    source, indices = node.all_input_nodes[0], as_tuple(call["indices"])
    if (names := _indexed(source, indices)) is None:
        return []
    return _named(node, names[2], (source, names[0]), *((index, names[1]) for index in indices))


def _index_put(node: Node, call: dict[str, Any]) -> list[Split]:
    if (names := _indexed(call["self"], call["indices"])) is None:
        return []
    indices = ((index, names[1]) for index in call["indices"])
    combine = Combine.SCATTER if call["accumulate"] else None
    return _named(
        node,
        names[0],
        (call["self"], names[0]),
        *indices,
        (call["values"], names[2]),
        combine=combine,
    )


def _index_add(node: Node, call: dict[str, Any]) -> list[Split]:
    own = _all(node, dimensions_of(node))
    given = ["index" if name is None else name for name in own]
    operands = (call["self"], own), (call["index"], ["index"]), (call["source"], given)
    return _named(node, own, *operands, combine=Combine.SCATTER)


def _matmul(node: Node, call: dict[str, Any]) -> list[Split]:
    *bias, left, right = node.args
    result = "bmn"[-len(shape_of(node)) :]
    operands = (left, "bmk"), (right, "bkn"), *((each, result) for each in bias)
    return _named(node, result, *operands, combine=None if bias else Combine.SUM)


def _grouped_matmul(node: Node, call: dict[str, Any]) -> list[Split]:
    """Along the rows that are in groups. A loop moves the groups' ends with each tile."""
    left, right, ends, *others = call.values()
    if ends is None or len(shape_of(left)) != 2 or any(isinstance(n, Node) for n in others):
        return []
    if len(shape_of(right)) == 3:
        return [Split(0, {left: 0})]
    return [Split(None, {left: 1, right: 0}, Combine.SUM)] if left is not right else []


def _along_rows(node: Node, call: dict[str, Any]) -> list[Split]:
    names = _all(node, [len(shape_of(node)) - 1])
    return _named(node, names, (node.args[0], names))


def _distances(node: Node, call: dict[str, Any]) -> list[Split]:
    batch = range(len(shape_of(node)) - 2)
    pairs, first = [*batch, "p", "r"], [*batch, "p", None]
    points = (call["x1"], first), (call["x2"], [*batch, "r", None])
    if "grad" not in call:
        return _named(node, pairs, *points)
    scores = (call["grad"], pairs), (call["cdist"], pairs)
    return _named(node, first, *points, *scores, combine=Combine.SUM)


def _along_batch(node: Node, call: dict[str, Any]) -> list[Split]:
    """A convolution's backward has to be asked for its input's gradient or for the others."""
    images = [call[name] for name in ("input", "self", "grad_output", "indices") if name in call]
    wanted, batch = call.get("output_mask", [True]), dict.fromkeys(images, 0)
    if node in registry.CONVOLUTION_KERNELS and not wanted[0]:
        return [Split(None, batch, Combine.SUM)]
    return [] if any(wanted[1:]) or len(shape_of(node)) < 3 else [Split(0, batch)]


# The first group that has an operator gives its rule. Reshapes have none: see `Axis`.
RULES: dict[registry.Group, Rule] = {
    registry.POINTWISE: lambda node, _: _apart_from(node, []),
    Group("alias clone copy detach expand full"): lambda node, _: _apart_from(node, []),
    Group("permute"): _permute,
    registry.ALONG_DIMENSIONS: _along,
    registry.DROPPING_DIMENSIONS: _reduction,
    Group("select_scatter"): _select_scatter,
    Group("constant_pad_nd"): _pad,
    Group("gather"): _gather,
    Group("scatter scatter_add scatter_reduce"): _scatter,
    Group("index _unsafe_index embedding"): _index,
    Group("index_put _unsafe_index_put"): _index_put,
    Group("index_add"): _index_add,
    Group("mm bmm addmm baddbmm"): _matmul,
    registry.GROUPED_MATMULS: _grouped_matmul,
    registry.QUANTIZED_MATMULS: _along_rows,
    Group("_cdist_forward _cdist_backward"): _distances,
    registry.ALONG_BATCH: _along_batch,
}
