"""A joint graph, and how a plan divides it: what is saved, packed and recomputed, and when."""

from collections.abc import Collection

from torch.fx import Graph, Node

from ..graph.joint import forward_nodes, gradient_nodes, inputs_at, is_tangent, outputs_at
from ..graph.nodes import ancestors, constants_of, data_operands, inputs_of, outputs
from ..graph.segments import Boundary, steps_of
from ..graph.values import tensor_nodes, tensor_of
from ..liveness.estimate import Estimate, estimate
from ..liveness.graph_pair import GraphPair
from ..ops.costs import encoding_of, packed_bytes
from ..ops.recompute import cheap_nodes
from ..plan import SegmentPlan
from .ownership import Ownership, Stock


class Joint:
    """A joint graph's nodes, by the half in which they have to run."""

    def __init__(
        self, graph: Graph, num_outputs: int, weights: Collection[Node], boundary: Boundary
    ) -> None:
        self.graph, self.boundary = graph, boundary
        # One copy serves every segment, so to each it is as free as a weight.
        self.weights = {*weights, *inputs_at(graph, self.boundary.shared_inputs)}
        self.forward = forward_nodes(graph, num_outputs)
        self.cheap = cheap_nodes(graph)
        results = outputs(graph)
        self.outputs = [node for node in results[:num_outputs] if isinstance(node, Node)]
        self.gradients = [node for node in results[num_outputs:] if isinstance(node, Node)]
        inputs = zip(inputs_of(graph), results[num_outputs:], strict=False)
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


class Partition:
    """Backward computes what it needs of the plan's values, and is handed the rest."""

    def __init__(self, joint: Joint, plan: SegmentPlan, ownership: Ownership | None = None) -> None:
        self.joint, self.plan, self._ownership = joint, plan, ownership
        nodes = {node.name: node for node in joint.graph.nodes}
        self.waits = {nodes[step]: nodes[first] for step, first in plan.waits}
        self.saved: dict[Node, None] = {}
        # The caller's tensors that are saved as private copies, each with the steps that read it.
        self.copied: dict[Node, list[Node]] = {}
        # Backward's steps. A recomputed one comes just before it is first needed.
        self.order: dict[Node, None] = {}
        for step in (*joint.backward, *joint.gradients):
            if step in self.waits:
                self._add(self.waits[step])
            self._add(step)
        self.packed = list(filter(encoding_of, self.saved))
        # The steps of backward that could have run in forward, or did.
        self.recomputed = [node for node in self.order if node not in joint.backward]

    def estimate(self, *, packs: bool = True) -> Estimate:
        joint, constants = self.joint, constants_of(self.joint.graph)
        early = ancestors([*joint.forward, *self.saved, *self.copied])
        pair = GraphPair(
            constants,
            forward=[node for node in joint.graph.nodes if node in early],
            outputs=joint.outputs,
            saved={node: node for node in tensor_nodes(self.saved)},
            tangents=tensor_nodes(filter(is_tangent, inputs_of(joint.graph))),
            backward=list(self.order),
            gradients=joint.gradients,
            activations=joint.activations,
            passed_on=outputs_at(joint.graph, joint.boundary.own_outputs),
            held_again=joint.boundary.held_again,
            reuses_buffers=not constants.caches_allocations,  # It is turned off if it does harm.
            packed_sizes={node: packed_bytes(node) for node in self.packed if packs},
            copied=self.copied,
            waits=self.waits,
        )
        return estimate(pair)

    def _add(self, step: Node) -> None:
        lacking, pending = set(), [step]
        while pending:
            node = pending.pop()
            if node in self.order or node in lacking:
                continue
            if node.name not in self.plan.recomputed and node not in self.joint.backward:
                self.saved[node] = None
            elif node.op == "call_function":
                lacking.add(node)
                for operand in data_operands(node):
                    if self._ownership is None or self._ownership.may_read(node, operand):
                        pending.append(operand)
                    else:
                        self.copied.setdefault(operand, []).append(node)
        self.order |= dict.fromkeys(sorted(lacking))


def stocks_partition(joint: Joint, stock: Stock) -> Partition:
    """Stock's choices, on a graph that passes may have changed since."""
    later = {n.name for n in steps_of(joint.graph) if n not in joint.forward}
    later -= {node.name for node in steps_of(stock.pair[0].graph)}
    again = {node.name for node in joint.forward} & stock.in_backward
    return Partition(joint, SegmentPlan(frozenset(later | again)))
