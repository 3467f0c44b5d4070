"""Whether doubling some of an operator's operands doubles its result."""

from collections.abc import Container

from torch.fx import Node

from .nodes import is_operator, value_of
from .storage import is_view

# Where a scaled operand may stand. With `any` just one of those places has one, as in a product.
# With `all` each has one or is zero, as in a sum.
PLACES = {
    name: rule
    for rule, names in {
        (all, (0,)): "clone neg sum mean convert_element_type cumsum gather",
        (all, (0, 1)): "add sub slice_scatter select_scatter",
        (all, (1, 2)): "where",
        (all, (0, 2)): "constant_pad_nd index_put",
        (all, (0, 3)): "scatter scatter_add",
        (any, (0, 1)): "mul mm bmm",
        (any, (0,)): "div",
    }.items()
    for name in names.split()
}


def is_linear_in(node: Node, scaled: Container[Node]) -> bool:
    """A gradient's formula is, but a custom `backward` need not be: it may clip, for one."""
    if not is_operator(node) or not getattr(value_of(node), "is_floating_point", bool)():
        return False
    name = node.target.overloadpacket.__name__  # type: ignore[union-attr]
    if is_view(node):
        return value_of(node).dtype == value_of(node.args[0]).dtype
    if name == "cat":
        return all(part in scaled or _is_zero(part) for part in node.all_input_nodes)
    if name == "fma":
        *factors, term = node.args
        count = sum(_is_in(factor, scaled) for factor in factors)
        return count == 1 and (_is_in(term, scaled) or _is_zero(term))
    if name not in PLACES or node.kwargs.keys() & {"rounding_mode", "reduce"}:
        return False
    how_many, places = PLACES[name]
    found = [i for i, arg in enumerate(node.args) if _is_in(arg, scaled)]
    if not set(found) <= set(places) or (name == "scatter" and len(node.args) > 4):
        return False
    if how_many is any:
        return len(found) == 1
    return all(i in found or i >= len(node.args) or _is_zero(node.args[i]) for i in places)


def _is_in(arg: object, scaled: Container[Node]) -> bool:
    return isinstance(arg, Node) and hasattr(value_of(arg), "dtype") and arg in scaled


def _is_zero(arg: object) -> bool:
    if not isinstance(arg, Node):
        return arg == 0
    name = getattr(getattr(arg.target, "overloadpacket", None), "__name__", "")
    if name in ("full", "scalar_tensor"):
        return _is_zero(arg.args[name == "full"])
    return (is_view(arg) or name in ("clone", "convert_element_type")) and _is_zero(arg.args[0])
