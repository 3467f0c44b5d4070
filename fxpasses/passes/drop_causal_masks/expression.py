"""Reading a mask in Dynamo's graph as a function of vectors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from ... import _torch
from ...graph.describe import dtype_name, operation_name
from ...graph.nodes import as_tuple, in_postorder
from ...graph.storage import storages_of
from ...graph.values import are_equal, requires_grad, shape_of, tensor_of, value_of
from ...liveness.lifetimes import totals_of
from ...ops.registry import Group, op_name
from ...runtime.attention.mask import (
    KEYS_DIM,
    POINTWISE_STEPS,
    ROWS_DIM,
    TRIANGLES,
    MaskProgram,
    MaskStep,
    has_rows_and_keys,
)

Dims = tuple[int | None, ...]  # For each dimension of a tensor, the mask's that it stands for.

Place = tuple[Node, Dims]

BROADCASTS = Group(
    "expand expand_as broadcast_to repeat to type_as bool float int long contiguous clone detach"
)
ADDING_DIMENSIONS = Group("getitem unsqueeze squeeze view reshape")
CONSTANTS = {"ones": 1, "zeros": 0, "full": None}


class WholeMask(Exception):
    """Its arguments are the node that needs the mask whole, and the reason."""


def is_matrix(node: object) -> bool:
    """Whether it has several rows and several columns, as far as can be told."""
    tensor = tensor_of(node)
    is_shaped = tensor is not None and 2 <= tensor.ndim <= 4
    return is_shaped and all(not are_equal(size, 1) for size in value_of(node).shape[-2:])


class MaskExpression:
    """The steps that work element by element, back to vectors or to a matrix that exists."""

    def __init__(self, mask: Node, writes: Mapping[Any, Node]) -> None:
        """`writes` has the last step that writes to each storage."""
        self.mask = mask
        self.whole: dict[Node, str] = {}  # The matrices that it reads as they are, and why.
        self._vectors: dict[Place, None] = {}
        self._steps: dict[Place, tuple[str, list[Any]]] = {}
        end = mask, self._aligned(mask, (0, 1, 2, 3))
        for place in in_postorder([end], self._operands):
            if call := self._call_at(place):
                self._steps[place] = call
            else:
                self._vectors[place] = None
        self._steps = self._steps or {(mask, ()): ("to", [end])}
        self.vectors, first = [node for node, _ in self._vectors], min(n for n, _ in self._steps)
        for node, _ in (*self._steps, *self._vectors):
            last = [writes[each] for each in storages_of([node]) if each in writes]
            if any(first < step for step in last):
                raise WholeMask(max(last), "it is written to")
            if requires_grad(node) or type(value_of(node)) is not _torch.FakeTensor:
                raise WholeMask(node, "it takes a gradient, or is no plain tensor")

    @property
    def uncopied(self) -> list[Node]:
        """The matrices that cannot be kept as bits."""
        return [node for node in self.whole if value_of(node).dtype != torch.bool]

    def program(self) -> str:
        """A step that only changes the shape or the device is left out."""
        names = {place: str(i) for i, place in enumerate(self._vectors)}
        steps, sizes, last_reads = list[MaskStep](), dict[str, int](), dict[str, int]()
        for place, (name, args) in self._steps.items():
            given, dtype = [names.get(arg, arg) for arg in args], value_of(place[0]).dtype
            is_same = name == "to" and value_of(args[0][0]).dtype == dtype
            if is_same and given[0] in sizes:
                names[place] = given[0]
                continue
            names[place] = str(len(self._vectors) + len(steps))
            sizes[names[place]] = dtype.itemsize
            last_reads |= dict.fromkeys([n for n in given if n in sizes], len(steps))
            steps.append(MaskStep(name, given, dtype_name(dtype)))
        lives = (
            (n, range(i, last_reads.get(key, i) + 1)) for i, (key, n) in enumerate(sizes.items())
        )
        vectors = [dims for _, dims in self._vectors]
        return MaskProgram(vectors, steps, max(totals_of(lives, len(steps)))).text()

    def _call_at(self, place: Place) -> tuple[str, list[Any]] | None:
        node, dims = place
        try:
            return self._call(node, dims) if has_rows_and_keys(dims) else None
        except WholeMask as whole:
            self.whole[node] = whole.args[1]
            return None

    def _aligned(self, node: Node, dims: Dims) -> Dims:
        """As broadcasting aligns it with a result."""
        shape = shape_of(node)
        pairs = zip(shape, dims[len(dims) - len(shape) :], strict=True)
        return tuple(None if are_equal(size, 1) else dim for size, dim in pairs)

    def _operands(self, place: Place) -> list[Place]:
        return [arg for arg in (self._call_at(place) or ("", []))[1] if isinstance(arg, tuple)]

    def _call(self, node: Node, dims: Dims) -> tuple[str, list[Any]]:
        name, args = op_name(node), list(node.args)
        if node.op == "placeholder":
            raise WholeMask(node, "it comes into the graph whole")
        source: Any = args[0] if args and tensor_of(args[0]) is not None else None
        if node in BROADCASTS and source and _broadcasts(source, node):
            return "to", [(source, self._aligned(source, dims))]
        if node in ADDING_DIMENSIONS and source and _adds_dimensions(source, node):
            own = (dim for dim in dims if dim is not None)
            return "to", [
                (source, tuple(None if are_equal(n, 1) else next(own) for n in shape_of(source)))
            ]
        kind, takes_keywords = name.removeprefix("new_").removesuffix("_like"), True
        if kind in CONSTANTS:
            fill = node.kwargs.get("fill_value", args[-1] if args else None)
            name, args = "full", [fill if kind == "full" else CONSTANTS[kind]]
        elif name in TRIANGLES and dims[-2:] == (ROWS_DIM, KEYS_DIM):
            args = [args[0], *(args[1:] or [node.kwargs.get("diagonal", 0)])]
        else:
            is_reordered = name == "where" and node.op == "call_method"
            takes_keywords = False
            name = "" if is_reordered or name == "to" or name not in POINTWISE_STEPS else name
        is_known = all(isinstance(arg, int | float) or tensor_of(arg) is not None for arg in args)
        if name == "full":
            is_known = isinstance(args[0], int | float)
        if not (name and is_known and args) or (node.kwargs and not takes_keywords):
            raise WholeMask(node, f"`{operation_name(node)}` cannot make a part of it")
        return name, [(n, self._aligned(n, dims)) if isinstance(n, Node) else n for n in args]


def _broadcasts(source: Node, node: Node) -> bool:
    pairs = zip(reversed(shape_of(source)), reversed(shape_of(node)), strict=False)
    return all(are_equal(own, 1) or are_equal(own, size) for own, size in pairs)


def _adds_dimensions(source: Node, node: Node) -> bool:
    """Whether it keeps every element, and only adds or removes dimensions of size 1."""
    indices = as_tuple(node.args[1]) if op_name(node) == "getitem" else ()
    is_plain = all(n is None or n is Ellipsis or isinstance(n, slice | int) for n in indices)
    before, after = ([n for n in shape_of(each) if not are_equal(n, 1)] for each in (source, node))
    is_same = len(before) == len(after) and all(map(are_equal, before, after))
    return is_plain and is_same and value_of(source).dtype == value_of(node).dtype
