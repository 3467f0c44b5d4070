"""Where a recomputed value may not stand in for forward's, from which it differs by rounding.

Inductor fuses differently in backward and skips casts to half precision inside a kernel, and a
chunk rounds its matmul differently. Two kinds of operator magnify that:

- A choice, such as a comparison or an `argmax`, turns it into another result.
- The difference between a score and its row's maximum turns it into a factor, once exponentiated.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

import torch
from torch.fx import Graph, Node

from .. import _torch
from .meta import SENSITIVE
from .nodes import CASTS, data_operands, example_sizes, tensor_of, torch_name, value_of
from .storage import is_view, tensors_in

HALF = (torch.bfloat16, torch.float16)
# Each value that these return is one of their operand's.
SELECTIONS = {"amax", "amin", "max", "min", "topk", "sort", "kthvalue", "median"}
SELECTIONS |= {"cummax", "cummin"}
INDEXING = SELECTIONS | {"argmax", "argmin", "bucketize", "searchsorted"}
# Their backward compares the result with the operand, or exponentiates the difference.
READ_WITH_OPERAND = {"logcumsumexp", "_ctc_loss", "segment_reduce"}
SIGNS = {"sign", "sgn", "signbit"}
STEPS = {"floor", "ceil", "round", "trunc", "frac", "fmod", "remainder"}
COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
COPIES = {"clone", "where", "cat", "repeat", "constant_pad_nd", "full", "scalar_tensor"}

# From a value to the statistics that backward must compute again whenever it so computes the value.
Ties = dict[Node, list[Node]]


def is_choice(node: Node) -> bool:
    """Whether rounding its operands could change more than a negligible share of its results.

    A constant threshold is crossed that often only in half precision, and zero is not even there.
    """
    name, operands = torch_name(node), _varying(node)
    if not operands or is_view(node) or node.target is operator.getitem:
        return False
    is_discrete = not all(map(_is_continuous, tensors_in([node])))
    if not _is_pointwise(node):
        return is_discrete and name in INDEXING
    if name in SIGNS or name in COMPARISONS:
        if may_tie(node) or any(map(is_drawn, pointwise_ancestors(node))):
            return True
        # A value differs from itself only if it is NaN.
        if name in SIGNS or node.args[1] in (0, math.inf, -math.inf, node.args[0]):
            return False
    elif not (name in STEPS or node.kwargs.get("rounding_mode") or _truncates(node)):
        return False
    return any(value_of(each).dtype in HALF for each in pointwise_ancestors(node))


def may_tie(node: Node) -> bool:
    """Whether a comparison's sides can be the very same number, as a value and its maximum can."""
    if torch_name(node) not in (*COMPARISONS, *SIGNS):
        return False
    differences = (n for n in pointwise_ancestors(node) if torch_name(n) == "sub")
    subtracted = (source for n in differences for source in exact_sources(_varying(n)))
    return len(_varying(node)) > 1 or any(_selection_of(source) for source in subtracted)


def round_before_ties(graph: Graph) -> list[Node]:
    """Have Inductor round what such a comparison reads as eager mode does. Returns those."""
    found = []
    for node in filter(may_tie, graph.nodes):
        inlined = pointwise_ancestors(node)
        if any(value_of(each).dtype in HALF for each in inlined):
            _torch.inductor.keep_rounding([node, *inlined])
            found.append(node)
    return found


def is_drawn(node: Node) -> bool:
    """Whether Inductor computes these random numbers from a seed."""
    return str(node.target).startswith(("prims.inductor_random", "prims.inductor_randint"))


def pointwise_ancestors(node: Node) -> list[Node]:
    """The floating-point values that a kernel which computes `node` may load or inline."""
    found = dict.fromkeys(_floats(node))
    pending = list(found)
    for each in pending:
        if _is_pointwise(each) or is_view(each):
            pending += (new := [operand for operand in _floats(each) if operand not in found])
            found |= dict.fromkeys(new)
    return pending


def exact_sources(
    nodes: Iterable[Node], also: Callable[[Node], bool] = lambda _: False
) -> list[Node]:
    """What these are views, copies or widened forms of. It looks through `also` too."""
    seen = dict.fromkeys(nodes)
    pending, found = list(seen), []
    for node in pending:
        if is_view(node) or torch_name(node) in COPIES or _widens(node) or also(node):
            pending += (new := [operand for operand in _floats(node) if operand not in seen])
            seen |= dict.fromkeys(new)
        elif _is_float(node):
            found.append(node)
    return found


def statistics(
    graph: Graph, meets: Callable[[Node], bool] = lambda node: torch_name(node) == "sub"
) -> Iterator[tuple[list[Node], list[Node]]]:
    """Each group of scores, with the values that are derived from them and then meet them again.

    Those are a softmax's maximum and a log-sum-exp, fused attention's included.
    """
    for node in graph.nodes:
        if torch_name(node) in SELECTIONS and _floats(node):
            scores, derived = exact_sources(_floats(node)), _derived_from(node)
            meeting = (user for each in derived for user in each.users if meets(user))
            if any({*scores} & {*exact_sources(_floats(user))} for user in meeting):
                yield scores, derived
        elif torch_name(node) in READ_WITH_OPERAND:
            yield exact_sources(_floats(node)), _derived_from(node)
        elif _is_attention(node):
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
    return any(
        n.target is operator.getitem and _is_attention(n.all_input_nodes[0]) for n in statistics
    )


def round_before_attention(graph: Graph, rebuilt: Collection[Node]) -> None:
    """Have queries and keys that backward rebuilds round at the same steps in both halves.

    They then differ by float32's rounding at most, as the kernel's own second scores do.
    """
    for scores, derived in statistics(graph):
        found = [node for node in scores if node in rebuilt] if is_attentions(derived) else []
        for node in found:
            found += [n for n in _floats(node) if n in rebuilt and n not in found]
        if any(value_of(node).dtype in HALF for node in found):
            _torch.inductor.keep_rounding(found)


def is_sensitive(node: Node) -> bool:
    return SENSITIVE in node.meta


def _derived_from(statistic: Node) -> list[Node]:
    """Itself, and what is computed from it without spreading over the scores again."""
    found, most = [statistic], _elements(statistic)
    for node in found:
        for user in node.users:
            is_narrow = _is_pointwise(user) and _elements(user) <= most
            follows = is_narrow or is_view(user) or user.target is operator.getitem
            if follows and _is_float(user) and user not in found:
                found.append(user)
    return found


def _selection_of(node: Node) -> bool:
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    return torch_name(maker) in (*SELECTIONS, "gather", "index")


def _is_attention(node: Node) -> bool:
    name = torch_name(node) or getattr(node.target, "__name__", "")
    is_fused = name.startswith("_scaled_dot_product_") or name == "flex_attention"
    return is_fused and "backward" not in name


def _is_pointwise(node: Node) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_tagged or node.target in CASTS or str(node.target) == "prims.fma.default"


def _widens(node: Node) -> bool:
    operands = _floats(node) if node.target in CASTS and _is_float(node) else []
    return any(value_of(n).itemsize < value_of(node).itemsize for n in operands)


def _truncates(node: Node) -> bool:
    return node.target in CASTS and value_of(node).dtype != torch.bool and not _is_float(node)


def _is_continuous(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _is_float(node: Node) -> bool:
    tensor = tensor_of(node)
    return tensor is not None and tensor.is_floating_point()


def _floats(node: Node) -> list[Node]:
    """A part of a view's several results stands for that view's operand."""
    if node.target is operator.getitem and is_view(node):
        node = node.all_input_nodes[0]
    return list(filter(_is_float, data_operands(node)))


def _varying(node: Node) -> list[Node]:
    return [operand for operand in _floats(node) if exact_sources([operand])]


def _elements(node: Node) -> int:
    return max((math.prod(example_sizes(t.shape)) for t in tensors_in([node])), default=0)
