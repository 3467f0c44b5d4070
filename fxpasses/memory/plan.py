"""What a step saves, packs and rebuilds, and in which order."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from torch.fx import Graph, Node

from ..graph.halves import forward_nodes, gradient_nodes, inputs_at
from ..graph.nodes import data_operands, outputs, tensor_of
from ..graph.segments import Boundary
from .costs import cheap_nodes
from .ownership import Ownership
from .packing import Encoding, encoding_of
from .stock import Stock


class Joint:
    """A joint graph's nodes, by the half in which they have to run."""

    def __init__(
        self,
        graph: Graph,
        num_outputs: int,
        weights: Collection[Node] = (),
        boundary: Boundary | None = None,
    ) -> None:
        self.graph, self.boundary = graph, boundary or Boundary()
        # One copy serves every segment, so to each it is as free as a weight.
        self.weights = {*weights, *inputs_at(graph, self.boundary.shared_inputs)}
        self.forward = forward_nodes(graph, num_outputs)
        self.cheap = cheap_nodes(graph)
        results = outputs(graph)
        self.outputs = [node for node in results[:num_outputs] if isinstance(node, Node)]
        self.gradients = [node for node in results[num_outputs:] if isinstance(node, Node)]
        inputs = zip(graph.find_nodes(op="placeholder"), results[num_outputs:], strict=False)
        self.trained = [node for node, gradient in inputs if gradient]
        # An input that takes a gradient and is no weight was computed earlier in the step.
        self.activations = [node for node in self.trained if node not in self.weights]
        # A costly operator that only backward needs runs there, whether or not it has to.
        # So does all that follows from it, or saving that would pull it into forward.
        waiting = gradient_nodes(graph)
        self.backward: dict[Node, None] = {}
        for node in graph.nodes:
            if node.op == "call_function" and node not in self.forward:
                is_costly = node not in self.cheap and tensor_of(node) is not None
                if is_costly or any(n in self.backward for n in node.all_input_nodes):
                    self.backward[node] = None
            if node in waiting:
                self.backward[node] = None


@dataclass(frozen=True)
class Plan:
    joint: Joint
    saved: tuple[Node, ...]
    # The caller's tensors that are saved as private copies, each with the steps that read the copy.
    copied: Mapping[Node, tuple[Node, ...]]
    packed: Mapping[Node, Encoding]  # Those of `saved` that fit in fewer bits.
    order: tuple[Node, ...]  # Backward's steps. A rebuilt one comes just before it is first needed.
    waits: Mapping[Node, Node]  # A step, and the one that has to finish before its result is read.

    @property
    def rebuilt(self) -> list[Node]:
        """The steps of backward that could have run in forward, or did."""
        return [node for node in self.order if node not in self.joint.backward]


def plan_for(
    joint: Joint,
    rebuilt: Collection[Node],
    ownership: Ownership | None = None,
    waits: Mapping[Node, Node] | None = None,
) -> Plan:
    """The plan in which backward computes what it needs of `rebuilt`, and is handed the rest."""
    waits = waits or {}
    position = {node: i for i, node in enumerate(joint.graph.nodes)}
    order: dict[Node, None] = {}
    saved: dict[Node, None] = {}
    copied: dict[Node, tuple[Node, ...]] = {}

    def add(wanted: Iterable[Node]) -> None:
        lacking, pending = set(), list(wanted)
        while pending:
            node = pending.pop()
            if node in order or node in lacking:
                continue
            if node not in rebuilt and node not in joint.backward:
                saved[node] = None
            elif node.op == "call_function":
                lacking.add(node)
                for operand in data_operands(node):
                    if ownership is None or ownership.may_read(node, operand):
                        pending.append(operand)
                    else:
                        copied[operand] = (*copied.get(operand, ()), node)
        order.update(dict.fromkeys(sorted(lacking, key=position.__getitem__)))

    for step in (*joint.backward, *joint.gradients):
        if step in waits:
            add([waits[step]])
        add([step])
    packed = {node: encoding for node in saved if (encoding := encoding_of(node))}
    return Plan(joint, tuple(saved), copied, packed, tuple(order), waits)


def stocks_plan(joint: Joint, stock: Stock) -> Plan:
    """Stock's choices, on a graph that passes may have changed since."""
    later = (n for n in joint.graph.nodes if n.op == "call_function" and n not in joint.forward)
    rebuilt = {node for node in later if node.name not in stock.in_forward}
    return plan_for(joint, rebuilt | {n for n in joint.forward if n.name in stock.in_backward})
