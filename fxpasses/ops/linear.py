"""Whether an operator's result scales with some of its operands."""

import operator
from collections.abc import Container

from torch.fx import Node

from ..graph.nodes import is_operator
from ..graph.storage import is_view
from ..graph.values import tensors_in, value_of
from .registry import LINEAR_IN, op_name


def is_linear_in(node: Node, scaled: Container[Node]) -> bool:
    """A gradient's formula is, but a custom `backward` need not be: it may clip, for one."""
    if node.target is operator.getitem:
        return True
    tensors = tensors_in([node])
    if not (is_operator(node) and tensors and all(each.is_floating_point() for each in tensors)):
        return False
    name = op_name(node)
    if is_view(node):
        return tensors[0].dtype == value_of(node.args[0]).dtype
    if name == "cat":
        return all(part in scaled or is_zero(part) for part in node.all_input_nodes)
    if name == "fma":
        *factors, term = node.args
        count = sum(_is_in(factor, scaled) for factor in factors)
        return count == 1 and (_is_in(term, scaled) or is_zero(term))
    rule = next((rule for group, rule in LINEAR_IN.items() if node in group), None)
    if rule is None or node.kwargs.keys() & {"rounding_mode", "reduce"}:
        return False
    how_many, places = rule
    found = [i for i, arg in enumerate(node.args) if _is_in(arg, scaled)]
    if not set(found) <= set(places) or (name == "scatter" and len(node.args) > 4):
        return False
    if how_many is any:
        return len(found) == 1
    return all(i in found or i >= len(node.args) or is_zero(node.args[i]) for i in places)


def _is_in(arg: object, scaled: Container[Node]) -> bool:
    return isinstance(arg, Node) and hasattr(value_of(arg), "dtype") and arg in scaled


def is_zero(arg: object) -> bool:
    if not isinstance(arg, Node):
        return arg == 0
    name = op_name(arg)
    if name in ("full", "scalar_tensor"):
        return is_zero(arg.args[name == "full"])
    return (is_view(arg) or name in ("clone", "convert_element_type")) and is_zero(arg.args[0])
