"""Which of forward's operators backward may run again, and get the same values."""

import operator

import torch
from torch.fx import Graph, Node

from ... import _torch
from ...graph.meta import PACKED, WORK
from ...graph.nodes import arguments, is_operator, is_random, outputs, tensor_of, value_of
from ...graph.rounding import is_drawn, is_sensitive
from ...graph.storage import is_view, tensors_in
from ...memory.costs import ATTENTION, is_cheap, packet_of, work

aten = torch.ops.aten


def is_repeatable(node: Node) -> bool:
    """Not what writes, talks to other ranks or may have effects, as a custom operator may.

    Nor a choice, which a rounding could change, nor Inductor's random numbers, which depend on
    the kernel that draws them. What is saved packed can be unpacked instead.
    """
    if packed_form_of(node) is not None:
        return True
    if is_sensitive(node) or is_drawn(node):
        return False
    if node.op == "get_attr":
        return tensor_of(node) is not None
    if node.op != "call_function" or node.meta.get("unbacked_bindings"):
        return False
    if node.target is operator.getitem:
        whole = node.all_input_nodes[0]
        if whole.target is _torch.run_and_save_rng_state:
            return random_state_of(node) is not None
        return is_repeatable(whole) and (
            is_view(node) or _is_floating(node) or _is_from_generator(whole)
        )
    if not is_operator(node):
        return getattr(node.target, "__module__", "") == "_operator"  # Arithmetic on sizes.
    if is_cheap(node):
        return True
    op = node.target
    is_pure = op.namespace in ("aten", "prims") and not _torch.operators.schema(op).is_mutable  # type: ignore[union-attr]
    devices = {tensor.device for tensor in tensors_in(node.all_input_nodes) if tensor.ndim}
    stays = devices <= {tensor.device for tensor in tensors_in([node])[:1]}
    return is_pure and stays and _is_floating(node) and not _draws(node)


def packed_form_of(node: Node) -> Node | None:
    saved = outputs(node.graph) if PACKED in node.meta else ()
    return next((n for n in saved if getattr(n, "name", None) == f"{node.name}_packed"), None)


def random_state_of(node: Node) -> Node | None:
    """If `node` is what a random operator returned: the generator's state before that."""
    if not _is_from_generator(node):
        return None
    return next((n for n in node.all_input_nodes[0].users if n.args[1:] == (0,)), None)


def note_random_states(graph: Graph) -> None:
    """Have each dropout that draws from the generator return the generator's state too."""
    for node in list(graph.nodes):
        if not (_draws(node) and packet_of(node) in (*ATTENTION, aten.native_dropout)):
            continue
        tensor = tensors_in([node])[0]
        with tensor.fake_mode:  # type: ignore[attr-defined]
            state = _torch.tensors.random_state(tensor.device)
        with graph.inserting_before(node):
            args = (node.target, *node.args)
            both = graph.call_function(_torch.run_and_save_rng_state, args, dict(node.kwargs))
            parts = [graph.call_function(operator.getitem, (both, index)) for index in (0, 1)]
        both.meta = node.meta | {"val": (state, value_of(node)), WORK: work(node)}
        for part, value in zip(parts, value_of(both), strict=True):
            part.meta = node.meta | {"val": value}
        node.replace_all_uses_with(parts[1])
        graph.erase_node(node)


def _is_from_generator(node: Node) -> bool:
    is_second = node.target is operator.getitem and node.args[1:] == (1,)
    return is_second and node.all_input_nodes[0].target is _torch.run_and_save_rng_state


def _draws(node: Node) -> bool:
    return is_random(node) and not (
        packet_of(node) in ATTENTION and not arguments(node)["dropout_p"]
    )


def _is_floating(node: Node) -> bool:
    return any(t.is_floating_point() or t.is_complex() for t in tensors_in([node])[:1])
