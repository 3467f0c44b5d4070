"""A step as the model of memory takes it, from a plan or from two graphs."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torch.fx import Graph, GraphModule, Node

from ..graph.halves import ancestors, is_tangent, outputs_at
from ..graph.meta import KEEP_STRIDES, NO_REUSE
from ..graph.nodes import input_index, outputs, tensor_of
from ..graph.segments import Boundary
from .device import Constants, constants_of
from .layout import relaid_operands
from .packing import packed_bytes
from .plan import Plan


@dataclass
class Step:
    constants: Constants
    forward: Sequence[Node]
    outputs: Sequence[Node]
    saved: Mapping[Node, Node]  # From what backward calls a value to what forward does.
    tangents: Sequence[Node]
    backward: Sequence[Node]
    gradients: Sequence[Node]
    lasting_gradients: Sequence[Node]  # Those that no earlier graph's backward consumes.
    relaid: Mapping[Node, Sequence[Node]]  # By convolution: the inputs that Inductor copies.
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
        return {operand for operand in copied if KEEP_STRIDES not in operand.meta}


def planned_step(plan: Plan, *, packs: bool = True) -> Step:
    joint, constants = plan.joint, constants_of(plan.joint.graph)
    early = ancestors([*joint.forward, *plan.saved, *plan.copied])
    return Step(
        constants,
        forward=[node for node in joint.graph.nodes if node in early],
        outputs=joint.outputs,
        saved={node: node for node in _tensors(plan.saved)},
        tangents=_tangents(joint.graph.find_nodes(op="placeholder")),
        backward=plan.order,
        gradients=joint.gradients,
        lasting_gradients=joint.gradients,
        relaid={},
        activations=joint.activations,
        passed_on=outputs_at(joint.graph, joint.boundary.own_outputs),
        held_again=joint.boundary.held_again,
        reuses_buffers=not constants.caches_allocations,  # There it is turned off if it does harm.
        packed_sizes={node: packed_bytes(node) for node in plan.packed if packs},
        copied=plan.copied,
        waits=plan.waits,
    )


def split_step(
    forward: GraphModule,
    backward: GraphModule,
    num_outputs: int,
    boundary: Boundary,
    *,
    is_for_inductor: bool = True,
    activations: Collection[int] = (),
    caller_holds_outputs: bool = True,
) -> Step:
    """`activations` are the indices of the inputs that an earlier graph computed."""
    results, gradients = outputs(forward.graph), outputs(backward.graph)
    inputs = forward.graph.find_nodes(op="placeholder")
    received = backward.graph.find_nodes(op="placeholder")
    by_name = {node.name: node for node in _tensors(results[num_outputs:])}
    saved = {node: by_name[node.name] for node in received if node.name in by_name}
    relaid = relaid_operands(forward) if is_for_inductor else {}
    if relaid:
        as_they_came = {name for name, node in saved.items() if KEEP_STRIDES in node.meta}
        relaid |= relaid_operands(backward, among=as_they_came)
    computed = [node for node in _tensors(inputs) if input_index(node) in activations]
    consumed = [g for node, g in zip(inputs, gradients, strict=False) if node in computed]
    return Step(
        constants_of(forward.graph),
        forward=list(forward.graph.nodes),
        outputs=_tensors(results[:num_outputs]),
        saved=saved,
        tangents=_tangents(received),
        backward=list(backward.graph.nodes),
        gradients=_tensors(gradients),
        lasting_gradients=[node for node in _tensors(gradients) if node not in consumed],
        relaid=relaid,
        activations=computed,
        caller_holds_outputs=caller_holds_outputs,
        passed_on=outputs_at(forward.graph, boundary.own_outputs),
        held_again=boundary.held_again,
        reuses_buffers=NO_REUSE not in forward.graph.output_node().meta,
    )


def inference_step(graph: Graph) -> Step:
    results = [node for node in outputs(graph) if isinstance(node, Node)]
    return Step(constants_of(graph), list(graph.nodes), results, {}, (), (), (), (), {})


def _tensors(values: Iterable[object]) -> list[Node]:
    return [node for node in values if isinstance(node, Node) and tensor_of(node) is not None]


def _tangents(inputs: Iterable[Node]) -> list[Node]:
    return _tensors(node for node in inputs if is_tangent(node))
