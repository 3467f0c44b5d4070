"""The large tensors from which a stretch is looked for."""

from torch.fx import Graph, Node

from ... import _torch, config
from ...graph.storage import is_view, readers_of, view_root
from ...graph.values import bytes_of, elements_of, shape_of, tensor_nodes
from ...ops.axes.rules import splits_of
from ...ops.registry import CASTS


def large_tensors(graph: Graph, smallest: float) -> list[Node]:
    """Those worth starting a stretch from, largest first."""
    made = (n for n in tensor_nodes(graph.nodes) if n.op == "call_function" and not is_view(n))
    large = [
        n for n in made if bytes_of(n) > smallest or any(map(_torch.sizes.may_grow, shape_of(n)))
    ]
    large = [node for node in large if splits_of(node) and not _is_at_an_edge(node)]
    least = max(map(elements_of, large), default=0) / config.NARROWING
    return sorted((n for n in large if elements_of(n) >= least), key=lambda n: -elements_of(n))


def _is_at_an_edge(node: Node) -> bool:
    """Whether it is as good as an input or a result, as a weight's cast or gradient is."""
    if node in CASTS and view_root(node.all_input_nodes[0]).op != "call_function":
        return True
    return all(n.op == "output" or (n in CASTS and _is_at_an_edge(n)) for n in readers_of(node))
