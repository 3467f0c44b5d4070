"""Where a recomputed value may not stand in for forward's, from which it differs by rounding.

Inductor fuses differently in backward and skips casts to half precision inside a kernel, and a
tile rounds its matmul differently. Two kinds of operator magnify that:

- A choice, such as a comparison or an `argmax`, turns it into another result.
- The difference between a score and its row's maximum turns it into a factor, once exponentiated.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

import torch
from torch.fx import Graph, Node

from .. import _torch
from ..graph.meta import SENSITIVE
from ..graph.nodes import data_operands, maker_of, reachable, torch_name
from ..graph.storage import is_view
from ..graph.values import elements_of, tensor_of, tensors_in, value_of
from . import registry

HALF = (torch.bfloat16, torch.float16)
PICKS = ("gather", "index")  # They may well pick a maximum.

# From a value to the statistics that backward must compute again whenever it so computes the value.
Ties = dict[Node, list[Node]]


def is_choice(node: Node) -> bool:
    """Whether rounding its operands could change more than a negligible share of its results.

    A constant threshold is crossed that often only in half precision, and zero is not even there.
    """
    if not _varying(node) or is_view(node) or node.target is operator.getitem:
        return False
    is_discrete = not all(t.is_floating_point() or t.is_complex() for t in tensors_in([node]))
    if node not in registry.POINTWISE:
        is_rounded = node in registry.QUANTIZERS or node in registry.PRODUCTS
        return is_discrete and (
            node in registry.INDEXING or (node in registry.PURE and not is_rounded)
        )
    truncates = node in registry.CASTS and is_discrete and value_of(node).dtype != torch.bool
    if node in registry.COMPARISONS:
        is_random = any(each in registry.DRAWN_FROM_SEED for each in pointwise_ancestors(node))
        if is_random or may_tie(node):
            return True
        # A value differs from itself only if it is NaN.
        if node in registry.SIGNS or node.args[1] in (0, math.inf, -math.inf, node.args[0]):
            return False
    elif not (node in registry.STAIRCASES or node.kwargs.get("rounding_mode") or truncates):
        return False
    return any(value_of(each).dtype in HALF for each in pointwise_ancestors(node))


def may_tie(node: Node) -> bool:
    """Whether a comparison's sides can be the very same number, as a value and its maximum can."""
    if node not in registry.COMPARISONS:
        return False
    differences = (n for n in pointwise_ancestors(node) if torch_name(n) == "sub")
    subtracted = (source for n in differences for source in exact_sources(_varying(n)))
    picked = (n for n in subtracted if maker_of(n) in registry.SELECTIONS or torch_name(n) in PICKS)
    return len(_varying(node)) > 1 or any(picked)


def round_before_ties(graph: Graph) -> list[Node]:
    """Have Inductor round what such a comparison reads as eager mode does. Returns those."""
    found = []
    for node in filter(may_tie, graph.nodes):
        inlined = pointwise_ancestors(node)
        if any(value_of(each).dtype in HALF for each in inlined):
            _torch.inductor.keep_rounding([node, *inlined])
            found.append(node)
    return found


def pointwise_ancestors(node: Node) -> list[Node]:
    """The floating-point values that a kernel which computes `node` may load or inline."""
    inlined = registry.POINTWISE
    return reachable(_floats(node), lambda n: _floats(n) if n in inlined or is_view(n) else ())


def exact_sources(
    nodes: Iterable[Node], also: Callable[[Node], bool] = lambda _: False
) -> list[Node]:
    """What these are views, copies or widened forms of. It looks through `also` too."""

    @functools.cache
    def is_exact(node: Node) -> bool:
        return is_view(node) or node in registry.EXACT_COPIES or _widens(node) or also(node)

    found = reachable(nodes, lambda node: _floats(node) if is_exact(node) else ())
    return [node for node in found if _is_float(node) and not is_exact(node)]


def statistics(
    graph: Graph, meets: Callable[[Node], bool] = lambda node: torch_name(node) == "sub"
) -> Iterator[tuple[list[Node], list[Node]]]:
    """Each group of scores, with the values that are derived from them and then meet them again.

    Those are a softmax's maximum and a log-sum-exp, fused attention's included.
    """
    for node in graph.nodes:
        if node in registry.SELECTIONS and _floats(node):
            scores, derived = exact_sources(_floats(node)), _derived_from(node)
            meeting = (user for each in derived for user in each.users if meets(user))
            if any({*scores} & {*exact_sources(_floats(user))} for user in meeting):
                yield scores, derived
        elif node in registry.READ_WITH_OPERAND:
            yield exact_sources(_floats(node)), _derived_from(node)
        elif node in registry.ATTENTION:
            sums = [user for user in node.users if user.args[1:] == (1,)]
            operands = (n for n in _floats(node) if n is not node.args[2] or n in node.args[:2])
            yield exact_sources(operands), [each for n in sums for each in _derived_from(n)]


def ties_of(
    graph: Graph, among: Collection[Node], is_accepted: Callable[[Node, list[Node]], bool]
) -> Ties:
    """For the statistics in `among`. A score that `is_accepted` passes the tie to its operands."""
    ties: Ties = defaultdict(list)
    for scores, derived in statistics(graph):
        derived = [node for node in derived if node in among]
        for source in exact_sources(scores, lambda node, own=derived: is_accepted(node, own)):  # type: ignore[misc]
            ties[source] += derived
    return dict(ties)


def is_attentions(statistics: Iterable[Node]) -> bool:
    return any(maker_of(node) in registry.ATTENTION for node in statistics)


def round_before_attention(graph: Graph, recomputed: Collection[Node]) -> None:
    """Have queries and keys that backward recomputes round at the same steps in both halves.

    They then differ by float32's rounding at most, as the kernel's own second scores do.
    """
    for scores, derived in statistics(graph):
        starts = [node for node in scores if node in recomputed] if is_attentions(derived) else []
        found = reachable(starts, lambda node: (n for n in _floats(node) if n in recomputed))
        if any(value_of(node).dtype in HALF for node in found):
            _torch.inductor.keep_rounding(found)


def is_reproducible(node: Node) -> bool:
    """Whether every kernel that computes it gets the same bits.

    A sum's order and an exponential's last bit depend on the kernel, and so does whether a product
    is rounded before it is added.
    """
    is_fused = registry.op_name(node) in ("add", "sub") and any(
        registry.op_name(source) == "mul" for source in exact_sources(_floats(node))
    )
    is_exact = is_view(node) or node.target is operator.getitem or node in registry.REPRODUCIBLE
    return is_exact and not is_fused


def is_sensitive(node: Node) -> bool:
    return SENSITIVE in node.meta


def _derived_from(statistic: Node) -> list[Node]:
    """Itself, and what is computed from it without spreading over the scores again."""
    most = elements_of(statistic)

    def follows(user: Node) -> bool:
        is_narrow = user in registry.POINTWISE and elements_of(user) <= most
        return _is_float(user) and (is_narrow or is_view(user) or user.target is operator.getitem)

    return reachable([statistic], lambda node: filter(follows, node.users))


def _widens(node: Node) -> bool:
    operands = _floats(node) if node in registry.CASTS and _is_float(node) else []
    return any(value_of(n).itemsize < value_of(node).itemsize for n in operands)


def _is_float(node: Node) -> bool:
    tensor = tensor_of(node)
    return tensor is not None and tensor.is_floating_point()


def _floats(node: Node) -> list[Node]:
    """A part of a view's several results stands for that view's operand."""
    return list(filter(_is_float, data_operands(maker_of(node) if is_view(node) else node)))


def _varying(node: Node) -> list[Node]:
    return [operand for operand in _floats(node) if exact_sources([operand])]
