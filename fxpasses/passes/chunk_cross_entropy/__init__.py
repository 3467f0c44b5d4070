"""A head and whatever loss follows it, a chunk of logits at a time."""

from collections.abc import Collection
from typing import NamedTuple

from torch.fx import GraphModule, Node

from ... import _torch
from ...graph.builder import UnknownLength
from ...graph.halves import forward_nodes
from ...graph.nodes import (
    arguments,
    data_operands,
    data_users,
    example_sizes,
    nbytes,
    outputs,
    value_of,
)
from ...graph.rows import shape_of
from ...graph.storage import tensors_in
from ...memory.chunking import SHARE
from ...memory.live_bytes import NEGLIGIBLE_BYTES, estimate, peak_of_inference
from ...memory.plan import stocks_plan
from ...memory.step import planned_step
from ...memory.tags import save_private_copy
from ...pipeline import JointContext, JointPass
from .early import take_gradients_early
from .heads import BEYOND_AN_MLP, find_heads, wide_from, widens
from .outline import outline
from .regions import Refusal, Regions
from .restate import restated


class Form(NamedTuple):
    graph_module: GraphModule
    peak: int
    runs: int  # Of the heads' matmuls.


class ChunkCrossEntropy(JointPass):
    """Run a head and its loss over chunks of rows, forward and backward, whatever the loss.

    1. A head is a matmul with a wide result. From there the rule follows operators that work
       within each row, slices of rows and sums over them, up to results that are small.
    2. Heads that meet share a loop. Inductor compiles its body once, for chunks of any length.
    3. If the gradient is linear in one number, or with a frozen head in one for each row, forward
       takes it and backward scales it. Otherwise, and in float16, backward runs the head again.
    4. A half-precision weight's gradient is added up in float32. Where that total would rival the
       logits, it is taken over chunks of classes, which need none.
    5. Logits that are also returned are written by the loop, and exist once.

    It declines when an operator needs several rows of logits at once, when they leave the graph
    without a loss, and when the peak would not fall.
    """

    def applies(self, graph_module: GraphModule, context: JointContext) -> bool:
        # The loop is a custom operator, which a saved program could not load without us.
        return context.compiler in ("inductor", "eager") and graph_module is context.root

    def run(self, graph_module: GraphModule, context: JointContext) -> bool:
        forward = forward_nodes(graph_module.graph, context.num_forward_outputs)
        found = [n for n in find_heads(forward) if self._has_loss(n, forward, context)]
        heads = {head.name: head for head in found}
        while heads:
            try:
                forms = [
                    _form(graph_module, heads, context, is_early) for is_early in (True, False)
                ]
            except Refusal as refusal:
                for head in (heads.pop(head.name, None) for head in refusal.heads):
                    if head is not None:
                        self._stays_whole(head, refusal.reason, refusal.node)
                continue
            except UnknownLength:
                reason = "the graph's inputs do not tell one of their sizes"
            else:
                if self._keep_best(graph_module, forms, heads.values(), context):
                    return True
                reason = "chunks would not lower the peak"
            for head in heads.values():
                self._stays_whole(head, reason)
            break
        return False

    def _has_loss(self, head: Node, forward: Collection[Node], context: JointContext) -> bool:
        wide = wide_from(head, forward)
        has_loss = any(n in forward and n not in wide for each in wide for n in data_users(each))
        results = outputs(head.graph)[: context.num_forward_outputs]
        returned = next((node for node in wide if node in results), None)
        hidden, logits = tensors_in([head.args[-2], head])
        if returned is None or context.stock is None or not widens(hidden, logits, BEYOND_AN_MLP):
            return has_loss
        source = ""
        if context.graph_break is not None:
            source, why = context.graph_break, "a graph break here comes before their last use"
            why += "; remove it (TORCH_LOGS=graph_breaks tells its cause)"
        elif has_loss:
            why = "they are returned; have the compiled function return the loss alone"
        else:
            why = "they are returned without a loss; compute it inside the compiled function"
        self.remark(returned, f"{_logits(head)} stay whole: {why}", applied=False, source=source)
        return has_loss

    def _keep_best(
        self,
        graph_module: GraphModule,
        forms: list[Form | None],
        heads: Collection[Node],
        context: JointContext,
    ) -> bool:
        limit = _peak(graph_module, context) - NEGLIGIBLE_BYTES
        lower = [form for form in forms if form and form.peak < limit]
        if not lower:
            return False
        # A matmul less is worth as much memory as a chunk takes.
        price = SHARE * max(nbytes(value_of(head)) for head in heads)
        best = min(lower, key=lambda form: form.peak + price * form.runs)
        repeats = (
            "no matmul is repeated" if best.runs == len(heads) else "backward computes them again"
        )
        for head in heads:
            self.remark(head, f"{_logits(head)} are made a chunk at a time, and {repeats}")
        graph_module.graph = best.graph_module.graph
        return True

    def _stays_whole(self, head: Node, reason: str, node: Node | None = None) -> None:
        self.remark(node or head, f"{_logits(head)} stay whole: {reason}", applied=False)


def _logits(head: Node) -> str:
    return f"logits of shape {list(example_sizes(shape_of(head)))}"


def _form(
    graph_module: GraphModule, names: Collection[str], context: JointContext, is_early: bool
) -> Form | None:
    trial = _torch.graphs.copy_graph_module(graph_module)
    graph = trial.graph
    heads = restated(graph, [node for node in graph.nodes if node.name in names])
    if is_early:
        if not take_gradients_early(Regions(graph, heads)):
            return None
        graph.eliminate_dead_code()
    calls = outline(graph, heads, is_compiled=context.compiler == "inductor")
    if context.stock is not None:
        _protect_operands(trial, context)
    runs = sum(len(arguments(call)["lefts"]) for call in calls)
    return Form(trial, _peak(trial, context), runs)


def _peak(graph_module: GraphModule, context: JointContext) -> int:
    if context.stock is None:
        return peak_of_inference(graph_module.graph)
    plan = stocks_plan(context.joint(graph_module), context.stock)
    return estimate(planned_step(plan, packs=False)).peak


def _protect_operands(graph_module: GraphModule, context: JointContext) -> None:
    """A loop in backward repeats forward's work, on tensors that may be the caller's."""
    assert context.stock is not None
    ownership, joint = context.ownership(graph_module), context.joint(graph_module)
    for node in joint.backward:
        for operand in data_operands(node) if node.name not in context.stock.names else ():
            if not ownership.may_read(node, operand):
                save_private_copy(operand, [node])
