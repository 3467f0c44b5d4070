"""Which operators backward may run again and get the same values, and which are cheap to."""

import functools
import operator

from torch.fx import Graph, Node

from .. import _torch
from ..graph.meta import PACKED
from ..graph.nodes import arguments, constants_of, has_signature, is_mutable, maker_of, outputs
from ..graph.storage import is_view
from ..graph.values import tensor_of, tensors_in
from . import registry
from .rounding import is_sensitive


def is_cheap(node: Node) -> bool:
    """Whether it costs about as much as reading its operands, and gives the same bits again."""
    if node.target is operator.getitem or is_view(node):
        return True
    if not _is_pure(node):
        return False
    is_pointwise = node in registry.POINTWISE and not registry.is_custom(node)
    return is_pointwise or node in registry.CHEAP or node in _cheap_for_partitioner()


def cheap_nodes(graph: Graph) -> set[Node]:
    """With fused attention too, if all of it is a small share of the multiplications."""
    attention = [n for n in graph.nodes if n in registry.FUSED_ATTENTION and not draws(n)]
    total = sum(map(registry.MULTIPLICATIONS, graph.nodes)) if attention else 0
    most = constants_of(graph).most_attention_share * total
    is_small = sum(map(registry.MULTIPLICATIONS, attention)) <= most
    return {*filter(is_cheap, graph.nodes), *(attention if is_small else ())}


def is_recomputable(node: Node) -> bool:
    """At any price. What is saved packed can be unpacked instead.

    A choice is not, since a rounding could change it. Nor are Inductor's random numbers.
    """
    if packed_form_of(node) is not None:
        return True
    if is_sensitive(node) or node in registry.DRAWN_FROM_SEED:
        return False
    if node.op == "get_attr":
        return tensor_of(node) is not None or any(n in registry.FUSED_ATTENTION for n in node.users)
    if node.op != "call_function" or node.meta.get("unbacked_bindings"):
        return False
    if node.target is operator.getitem:
        whole = node.all_input_nodes[0]
        if whole.target is _torch.run_and_save_rng_state:
            return random_state_of(node) is not None
        is_exact = is_view(node) or _is_floating(node) or _is_from_generator(whole)
        return is_exact and is_recomputable(whole)
    is_arithmetic_on_sizes = registry.is_pythons(node.target)
    return is_arithmetic_on_sizes or is_cheap(node) or (_is_pure(node) and _is_floating(node))


def recomputed_from(node: Node) -> list[Node]:
    if (packed := packed_form_of(node)) is not None:
        return [packed]
    state = random_state_of(node)
    return [state, *node.all_input_nodes[0].all_input_nodes] if state else node.all_input_nodes


def draws(node: Node) -> bool:
    """Attention is tagged as random even where it has no dropout."""
    is_without = node in registry.FUSED_ATTENTION and not arguments(node).get("dropout_p")
    return node in registry.RANDOM and not is_without


def packed_form_of(node: Node) -> Node | None:
    saved = outputs(node.graph) if PACKED in node.meta else ()
    return next((n for n in saved if getattr(n, "name", None) == f"{node.name}_packed"), None)


def random_state_of(node: Node) -> Node | None:
    """If `node` is what a random operator returned: the generator's state before that."""
    if not _is_from_generator(node):
        return None
    return next((n for n in node.all_input_nodes[0].users if n.args[1:] == (0,)), None)


def _is_from_generator(node: Node) -> bool:
    is_second = node.target is operator.getitem and node.args[1:] == (1,)
    return is_second and node.all_input_nodes[0].target is _torch.run_and_save_rng_state


def _is_floating(node: Node) -> bool:
    is_rounded = maker_of(node) in registry.QUANTIZERS or node in registry.QUANTIZED_MATMULS
    return is_rounded or any(
        t.is_floating_point() or t.is_complex() for t in tensors_in([node])[:1]
    )


def _is_pure(node: Node) -> bool:
    """Not if it writes, draws or crosses devices. A custom operator may do anything."""
    if not has_signature(node) or is_mutable(node) or draws(node):
        return False
    devices = {tensor.device for tensor in tensors_in(node.all_input_nodes) if tensor.ndim}
    stays = len(devices | {tensor.device for tensor in tensors_in([node])[:1]}) <= 1
    stays |= node in registry.FUSED_ATTENTION  # It may read a table of its tiles on the host.
    return stays and (node in registry.PURE or not registry.is_custom(node))


@functools.cache
def _cheap_for_partitioner() -> registry.Group:
    names = map(registry.name_of_op, _torch.partitioner_op_list().recomputable_ops)
    return registry.Group(" ".join(names))
