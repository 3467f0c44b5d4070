"""A forward and its backward as the model of live bytes takes them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from torch.fx import GraphModule, Node

from ..config import DeviceConstants
from ..graph.joint import is_tangent, outputs_at
from ..graph.meta import KEEP_STRIDES, NO_REUSE
from ..graph.nodes import constants_of, input_index, inputs_of, outputs
from ..graph.segments import Boundary
from ..graph.values import tensor_nodes
from .inductor.layout import relaid_operands


@dataclass
class GraphPair:
    constants: DeviceConstants
    forward: Sequence[Node]
    outputs: Sequence[Node]
    # From what backward calls a value to what forward does.
    saved: Mapping[Node, Node] = field(default_factory=dict)
    tangents: Sequence[Node] = ()
    backward: Sequence[Node] = ()
    gradients: Sequence[Node] = ()
    consumed: Collection[Node] = ()  # The gradients that an earlier graph's backward frees.
    # By convolution: the inputs that Inductor copies.
    relaid: Mapping[Node, Sequence[Node]] = field(default_factory=dict)
    activations: Collection[Node] = ()  # The inputs that an earlier graph computed.
    caller_holds_outputs: bool = True
    passed_on: Collection[Node] = ()  # The outputs that only a later segment gets.
    held_again: int = 0  # As in `Boundary`.
    reuses_buffers: bool = True
    fuses: bool = True  # Without Inductor, each operator runs by itself and in its turn.
    # What a plan has decided, but its graph does not show yet.
    packed_sizes: Mapping[Node, int] = field(default_factory=dict)
    copied: Collection[Node] = ()
    waits: Mapping[Node, Node] = field(default_factory=dict)

    @property
    def saved_relaid(self) -> set[Node]:
        """The inputs that, if they are saved, Inductor saves as its channels-last copies."""
        copied = (operand for node in self.forward for operand in self.relaid.get(node, ()))
        return {n for n in copied if n.op == "placeholder" and KEEP_STRIDES not in n.meta}


def pair_of(
    forward: GraphModule,
    backward: GraphModule,
    num_outputs: int,
    boundary: Boundary,
    *,
    is_for_inductor: bool = True,
    activations: Collection[int] = (),
) -> GraphPair:
    """`activations` are the indices of the inputs that an earlier graph computed."""
    results, gradients = outputs(forward.graph), outputs(backward.graph)
    inputs, received = inputs_of(forward.graph), inputs_of(backward.graph)
    by_name = {node.name: node for node in tensor_nodes(results[num_outputs:])}
    saved = {node: by_name[node.name] for node in received if node.name in by_name}
    relaid = relaid_operands(forward) if is_for_inductor else {}
    if relaid:
        as_they_came = {name for name, node in saved.items() if KEEP_STRIDES in node.meta}
        relaid |= relaid_operands(backward, among=as_they_came)
    computed = [node for node in tensor_nodes(inputs) if input_index(node) in activations]
    return GraphPair(
        constants_of(forward.graph),
        forward=list(forward.graph.nodes),
        outputs=tensor_nodes(results[:num_outputs]),
        saved=saved,
        tangents=tensor_nodes(filter(is_tangent, received)),
        backward=list(backward.graph.nodes),
        gradients=tensor_nodes(gradients),
        consumed=[g for node, g in zip(inputs, gradients, strict=False) if node in computed],
        relaid=relaid,
        activations=computed,
        passed_on=outputs_at(forward.graph, boundary.own_outputs),
        held_again=boundary.held_again,
        reuses_buffers=NO_REUSE not in forward.graph.output_node().meta,
    )
