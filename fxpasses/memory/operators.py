"""What one node allocates, and what kind of code Inductor makes of it."""

import enum
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .. import _torch
from ..graph.nodes import arguments, data_operands, nbytes, tensor_of, value_of
from ..graph.storage import is_view, readers_of
from ..graph.strides import is_dense_in, memory_order
from .costs import ATTENTION_BACKWARD, MATMULS, packet_of


class Kind(enum.Enum):
    NOTHING = enum.auto()  # It computes no tensor.
    VIEW = enum.auto()
    STORED_VIEW = enum.auto()  # A view that needs its base in memory.
    POINTWISE = enum.auto()
    REDUCTION = enum.auto()
    STORED_LOOP = enum.auto()  # A loop that is never inlined.
    SCATTER = enum.auto()  # It writes into a copy of its first operand.
    CALL = enum.auto()


def _named(kind: Kind, names: str) -> dict[str, Kind]:
    return dict.fromkeys(names.split(), kind)


# Pointwise, but an element of the result does not come from the same place in the operands.
MOVING = _named(
    Kind.POINTWISE,
    """embedding index _unsafe_index _unsafe_masked_index gather constant_pad_nd slice_scatter
    select_scatter repeat rev avg_pool2d avg_pool2d_backward _adaptive_avg_pool2d""",
)
KINDS = {
    **MOVING,
    **_named(
        Kind.POINTWISE,
        """convert_element_type _to_copy copy iota full scalar_tensor lift_fresh_copy fma
        _low_memory_max_pool_offsets_to_indices inductor_lookup_seed""",
    ),
    **_named(
        Kind.REDUCTION,
        """sum mean amax amin max min argmax argmin prod any var var_mean prepare_softmax_online
        _low_memory_max_pool_with_offsets""",
    ),
    **_named(
        Kind.SCATTER,
        """index_put _unsafe_index_put _unsafe_masked_index_put_accumulate scatter scatter_add
        scatter_reduce""",
    ),
    **_named(Kind.STORED_LOOP, "cat inductor_random inductor_randint copy_"),
    **_named(Kind.STORED_VIEW, "as_strided inductor_force_stride_order wait_tensor"),
}
TRANSCENDENTAL = {"exp", "log", "log10", "log1p", "log2", "sigmoid", "tanh"}
RESHAPES = {"view", "reshape", "_unsafe_view"}
KEEPING_ORDER = {*RESHAPES, "alias", "detach", "squeeze", "unsqueeze"}
# A loop follows the order of the memory if it can, so `permute` is among them.
KEEPING_ORDER |= {"permute", "expand", "inductor_force_stride_order", "wait_tensor"}
# These take a tensor only for its device, or to wait for it.
ALLOCATING = {"new_empty", "new_empty_strided"}

# By an operator's full name: what it takes while it runs, from its arguments' example values.
SCRATCH: dict[str, Callable[[Mapping[str, Any]], int]] = {}


class Traits(NamedTuple):
    kind: Kind
    operands: list[Node]
    nbytes: int
    elements: int
    parts: Mapping[Any, tuple[int, int]] | None  # The same two for several results, by path.
    iterations: int  # Of its loop.
    reduction: tuple[int, bool] | None  # How many results, and whether each is one of a row.
    in_step: list[Node]  # The operands whose elements stay at their places.
    constants: tuple[float, ...]
    is_transcendental: bool
    is_pooled: bool  # Whether Inductor's own code allocates its result.
    scratch: int


def traits_of(node: Node) -> Traits:
    """They are kept on the node, since a pass judges many plans for one graph."""
    args, traits = vars(node).get("_fxpasses_traits", (None, None))
    if traits is None or args is not node.args:
        traits = _traits(node)
        vars(node)["_fxpasses_traits"] = node.args, traits
    return traits


def scratch_of(node: Node) -> int:
    rule = SCRATCH.get(str(packet_of(node)))
    return rule(torch.fx.map_arg(arguments(node), value_of)) if rule else 0


def feeds_only_pointwise(node: Node) -> bool:
    return all(traits_of(reader).kind is Kind.POINTWISE for reader in readers_of(node))


def _traits(node: Node) -> Traits:
    name, value = getattr(packet_of(node), "__name__", ""), value_of(node)
    operands = [operand for operand in data_operands(node) if _holds_tensors(operand)]
    kind, (size, elements) = _kind(node, name, operands), _size(value)
    parts = dict(_parts(value)) if isinstance(value, tuple | list | dict) else None
    iterations = _size(value_of(operands[0]))[1] if kind is Kind.REDUCTION else elements
    return Traits(
        kind,
        [] if name in ALLOCATING else operands,
        0 if name == "copy_" else size,
        elements,
        parts,
        iterations,
        reduction=_reduction(node, operands[0]) if kind is Kind.REDUCTION else None,
        in_step=[n for n in operands if _reads_in_step(node, name, kind, n, iterations)],
        constants=tuple(n for n in node.args if isinstance(n, int | float)) if operands else (),
        is_transcendental=name in TRANSCENDENTAL,
        is_pooled=kind is not Kind.CALL or packet_of(node) in MATMULS or name in ALLOCATING,
        scratch=scratch_of(node),
    )


def _kind(node: Node, name: str, operands: list[Node]) -> Kind:
    if node.op != "call_function" or not _holds_tensors(node):
        return Kind.NOTHING
    if name in KINDS and (KINDS[name] is not Kind.REDUCTION or len(operands) == 1):
        return KINDS[name]
    if (is_view(node) or node.target is operator.getitem) and operands:
        return Kind.VIEW
    return Kind.POINTWISE if torch.Tag.pointwise in getattr(node.target, "tags", ()) else Kind.CALL


def _reduction(node: Node, operand: Node) -> tuple[int, bool]:
    source, value = value_of(operand), value_of(node)
    dims = arguments(node).get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(source.ndim)
    is_of_rows = not source.ndim or source.ndim - 1 in [dim % source.ndim for dim in dims]
    return _size(value[0] if isinstance(value, tuple | list) else value)[1], is_of_rows


def _reads_in_step(node: Node, name: str, kind: Kind, operand: Node, iterations: int) -> bool:
    source = tensor_of(operand)
    if source is None:
        return False
    if name in ("slice", "slice_scatter"):  # The one undoes the other, as for shifted logits.
        call = arguments(node)
        return not call["start"] and call["step"] == 1
    if name in RESHAPES and _closes_gaps(operand):
        return False
    is_view = kind is Kind.VIEW or kind is Kind.STORED_VIEW
    stays = name in KEEPING_ORDER if is_view else name not in MOVING and name != "cat"
    return stays and _size(source)[1] == iterations


def _closes_gaps(node: Node) -> bool:
    source = tensor_of(node.args[0]) if node.target is torch.ops.aten.clone.default else None
    return source is not None and not is_dense_in(source, memory_order(source))


def _holds_tensors(node: Node) -> bool:
    value = value_of(node)
    if isinstance(value, tuple | list | dict):
        return any(isinstance(leaf, torch.Tensor) for leaf in _torch.pytree.tree_leaves(value))
    return isinstance(value, torch.Tensor)


def _parts(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, tuple[int, int]]]:
    if isinstance(value, tuple | list | dict):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _parts(part, (*path, key))
    else:
        yield path, _size(value)


def _size(value: Any) -> tuple[int, int]:
    """Its bytes and its elements."""
    tensor = tensor_of(value)
    if tensor is None:
        return 0, 0
    size = nbytes(tensor)
    return size, size // tensor.element_size()


def _convolution_scratch(call: Mapping[str, Any]) -> int:
    """oneDNN lays the weight out in blocks, and takes its gradient in that layout too."""
    weight, wanted = call["weight"], call.get("output_mask", (True, False))
    return nbytes(weight) * (2 if wanted[1] else 1) if weight.is_cpu else 0


def _attention_scratch(call: Mapping[str, Any]) -> int:
    """A GPU's kernels sum the query's gradient in float32."""
    query = call["query"]
    return 0 if query.is_cpu or query.element_size() == 4 else 2 * nbytes(query)


SCRATCH.update(dict.fromkeys(map(str, ATTENTION_BACKWARD), _attention_scratch))
SCRATCH["aten.convolution"] = SCRATCH["aten.convolution_backward"] = _convolution_scratch
