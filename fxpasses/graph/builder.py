"""Adding nodes that carry an example value and the user's source line."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from .. import _torch
from .nodes import ancestors, aten, inputs_of, prims
from .strides import inverse_order, is_dense_in
from .values import sizes_among, value_of

INHERITED_META = (
    *("stack_trace", "nn_module_stack", "fwd_nn_module_stack", "source_fn_stack", "torch_fn"),
    *("fwd_source_fn_stack", "from_node", "seq_nr", "custom"),
)


class UnknownLength(Exception):
    """No node of the graph tells a symbolic length."""


class Builder:
    """Inserts nodes before `before`, attributed to `origin`."""

    def __init__(self, before: Node, origin: Node | None = None) -> None:
        self.before, self.origin = before, origin or before

    def call(self, op: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> Node:
        """A text names a tensor's method, for Dynamo's graph."""
        kind = "call_method" if isinstance(op, str) else "call_function"
        with self.before.graph.inserting_before(self.before):
            node = self.before.graph.create_node(kind, op, args, kwargs)
        node.meta.update({k: v for k, v in self.origin.meta.items() if k in INHERITED_META})
        # A factory has no operand to take the fake mode from.
        with getattr(value_of(self.origin), "fake_mode", contextlib.nullcontext()):
            is_dynamos = "example_value" in self.origin.meta and "val" not in self.origin.meta
            refresh_value(node, "example_value" if is_dynamos else "val")
        return node

    def full(self, lengths: Sequence[Any], fill: Any, dtype: torch.dtype) -> Node:
        device = value_of(self.origin).device
        return self.call(aten.full.default, list(lengths), fill, dtype=dtype, device=device)

    def iota(self, length: Any, dtype: torch.dtype = torch.int64, step: int = 1) -> Node:
        like = {"dtype": dtype, "device": value_of(self.origin).device, "requires_grad": False}
        return self.call(prims.iota.default, length, start=0, step=step, **like)

    def arithmetic(self, op: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        """Arithmetic on lengths, each a number or a node."""
        is_static = isinstance(left, int) and isinstance(right, int)
        if op is operator.mul and 1 in (left, right):
            return left if right == 1 else right
        return op(left, right) if is_static else self.call(op, left, right)

    def product(self, lengths: Sequence[Any]) -> Any:
        return functools.reduce(functools.partial(self.arithmetic, operator.mul), lengths, 1)

    def from_inputs(self, lengths: Sequence[Any]) -> list[Any] | None:
        """Symbolic lengths, computed from the graph's integer inputs. None if they do not tell."""
        return self._from(inputs_of(self.before.graph), lengths)

    def lengths(self, lengths: Sequence[Any]) -> list[Any]:
        """The same, and from lengths that depend on data too. It raises `UnknownLength`."""
        found = self.from_inputs(lengths) or self._from(reversed(self.before.graph.nodes), lengths)
        if found is None:
            raise UnknownLength
        return found

    def _from(self, nodes: Iterable[Node], lengths: Sequence[Any]) -> list[Any] | None:
        symbols = sizes_among(nodes)
        found = [_torch.sizes.symbolic_size(length, symbols, self.arithmetic) for length in lengths]
        return None if None in found else found

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        if value_of(node).dtype == dtype:
            return node
        return self.call(prims.convert_element_type.default, node, dtype)

    def contiguous(self, node: Node) -> Node:
        value = value_of(node)
        return node if is_dense_in(value, range(value.ndim)) else self.contiguous_copy(node)

    def reshape(self, node: Node, lengths: Sequence[Any]) -> Node:
        return self.call(aten.view.default, self.contiguous(node), list(lengths))

    def size(self, node: Node) -> list[Any]:
        return self._lengths(aten.sym_size.int, node, value_of(node).shape)

    def stride(self, node: Node) -> list[Any]:
        return self._lengths(aten.sym_stride.int, node, value_of(node).stride())

    def _lengths(self, op: Any, node: Node, lengths: Sequence[Any]) -> list[Any]:
        pairs = enumerate(lengths)
        return [n if isinstance(n, int) else self.call(op, node, dim) for dim, n in pairs]

    def permute(self, node: Node, order: Sequence[int]) -> Node:
        is_identity = list(order) == sorted(order)
        return node if is_identity else self.call(aten.permute.default, node, list(order))

    def contiguous_copy(self, node: Node) -> Node:
        return self.call(aten.clone.default, node, memory_format=torch.contiguous_format)

    def with_fixed_strides(self, node: Node) -> Node:
        """`node`, in a form whose strides Inductor cannot choose anew."""
        stride = self.stride(node)
        if _torch.inductor.can_force_strides(stride):
            return self.call(_torch.inductor_prims.force_stride_order, node, stride)
        return self.call(aten.as_strided.default, node, self.size(node), stride)

    def empty_like(self, node: Node, order: Sequence[int], anchor: Node) -> Node:
        """Memory with the metadata of `node`, laid out in `order`, that waits for `anchor`."""
        size, value = self.size(node), value_of(node)
        like = {"dtype": value.dtype, "device": value.device}
        empty = self.call(aten.new_empty.default, anchor, [size[dim] for dim in order], **like)
        return self.permute(empty, inverse_order(order))


def evaluate(op: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run `op` on example values."""
    leaves = _torch.pytree.tree_leaves((args, kwargs))
    modes = (leaf.fake_mode for leaf in leaves if isinstance(leaf, _torch.FakeTensor))
    fake_mode = next(modes, contextlib.nullcontext())
    # The graph's dtypes are settled, so autocast must not choose again.
    with fake_mode, _torch.enable_python_dispatcher(), _torch.without_autocast():
        return op(*args, **kwargs)


def refresh_value(node: Node, key: str = "val") -> None:
    """Compute the node's example value from its inputs', where they all have one."""
    if all(key in source.meta for source in node.all_input_nodes):
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value_of)
        op = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
        node.meta[key] = evaluate(op, args, kwargs)


def reroute(readers: Sequence[Node], old: Node, new: Node) -> None:
    """Have `readers`, and no other users of `old`, read `new` instead."""
    for reader in readers:
        reader.replace_input_with(old, new)


def erase_unused(*nodes: Node) -> None:
    """Remove `nodes` if nothing reads them, and in turn the pure nodes that only they read."""
    pending, erased = list(nodes), set()
    while pending:
        node = pending.pop()
        if node not in erased and not node.users and not node.is_impure():
            pending += node.all_input_nodes
            node.graph.erase_node(node)
            erased.add(node)


def computed_on_host(constant: Node) -> Any:
    """The real value of a node that depends on no input."""
    values: dict[Node, Any] = {}
    steps = sorted(ancestors([constant]))
    last_reader = {operand: node for node in steps for operand in node.all_input_nodes}

    def on_host(value: Any) -> Any:
        is_device = isinstance(value, torch.device | str)
        return values[value] if isinstance(value, Node) else "cpu" if is_device else value

    with torch.device("cpu"):
        for node in steps:
            args, kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), on_host)
            op = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
            values[node] = op(*args, **kwargs)
            del args, kwargs
            for operand in node.all_input_nodes:
                values[operand] = None if last_reader[operand] is node else values[operand]
    return values[constant]
