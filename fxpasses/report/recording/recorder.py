"""One graph's report, gathered as the graph passes through the stages."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from torch.fx import Node

from ...graph.describe import listing
from ...graph.joint import gradient_nodes, saved_by_forward, user_outputs
from ...graph.nodes import inputs_of, outputs
from ...graph.segments import Segment, steps_of
from ...graph.storage import view_root
from ...graph.values import tensor_nodes
from ...liveness.segment_chain import SegmentChain
from ...passes.contiguous_before_view import ContiguousBeforeView
from ...passes.contiguous_before_view.tracing import is_traced_copy
from ...passes.infra import Context, Observer, name_of
from ...passes.infra.base import is_builtin
from ...passes.recompute_cheap_activations import RECOMPUTED
from ...passes.tile_large_tensors import TileLargeTensors
from ...planning.ownership import Halves
from ...runtime.budget.entry import OnPlan
from ..data import KEPT, GraphReport, SavedTensor, Snapshot
from .usage import Place, Usage, chained, relocated, row_of, usage_of

# What tells a tensor in two traces of one program, whose nodes are numbered differently.
Identity = tuple[str, ...]


class PassLog(Observer):
    """The passes' remarks, and the graph on both sides of each pass that changed it."""

    def __init__(self, record: GraphReport) -> None:
        self.record = record
        self._before = ""
        # The copies made while tracing count as the work of the pass that supplied the rule.
        self._hides_copies = True

    def stage_starts(self, context: Context) -> None:
        self._hides_copies, self._before = True, self._listing(context)
        context.remarks = self.record.remarks

    def pass_ran(self, item: object, modified: bool, context: Context) -> None:
        self._hides_copies &= not isinstance(item, ContiguousBeforeView)
        if modified and (after := self._listing(context)) != self._before:
            snapshot = Snapshot(name_of(item), context.stage, self._before, after)
            self.record.snapshots.append(snapshot)
            self._before = after

    def _listing(self, context: Context) -> str:
        def hide(node: Node) -> bool:
            return self._hides_copies and is_traced_copy(node)

        # A pass on a forward graph may change its other half too.
        halves = context.root, context.backward
        return "\n# backward\n".join(listing(half, hide) for half in halves if half is not None)


class Recorder(PassLog):
    """Nested regions are split first, so the outermost graph has the last word."""

    def __init__(self, place: Place, is_for_inductor: bool, on_plan: OnPlan | None = None) -> None:
        super().__init__(GraphReport(""))
        self.place, self.is_for_inductor, self._on_plan = place, is_for_inductor, on_plan
        self.chain: SegmentChain | None = None
        self.saved_by_segment: list[Sequence[SavedTensor]] = []
        self.saw_joint_stage = False
        # After some passes on Dynamo's graph, stock's figures take a trace of their own.
        self.lost_stocks_graph = False
        self.stock = self.ours = Usage()
        self.saved_outputs: list[int] = []  # Among Dynamo's outputs.
        self._traced_passes: list[str] = []  # Those that changed Dynamo's graph.
        self._joint: dict[str, Identity] = {}
        self._fates: dict[Identity, str] = {}
        self._tiled: dict[Identity, str] = {}
        # By a segment's id: the one that was compiled for it, and who watched that.
        self._parts: dict[int, tuple[Segment, Recorder]] = {}

    def stage_starts(self, context: Context) -> None:
        super().stage_starts(context)
        if context.stage == "joint" and context.root is not None:
            self.saw_joint_stage = True
            tensors = tensor_nodes(context.root.graph.nodes if context.stock else ())
            self._joint = {node.name: identity_of(row_of(node)) for node in tensors}

    def pass_ran(self, item: object, modified: bool, context: Context) -> None:
        super().pass_ran(item, modified, context)
        if modified and context.stage == "traced":
            self._traced_passes.append(name_of(item))
            self.lost_stocks_graph |= context.changed_gradients or not is_builtin(item)
        elif isinstance(item, TileLargeTensors) and modified and context.root is not None:
            names = {node.name for node in context.root.graph.nodes}
            gone = [self._joint.pop(name) for name in self._joint.keys() - names]
            self._tiled |= dict.fromkeys(gone, f"never made, after {name_of(item)}")

    def was_split(self, halves: Halves, context: Context) -> None:
        assert context.stock is not None
        (forward, backward), num_outputs = halves, context.stock.num_outputs
        self.stock, self.ours = (
            usage_of(pair, num_outputs, context.boundary, self.place, self.is_for_inductor)
            for pair in (context.stock.pair, halves)
        )
        self.saved_by_segment = [self.ours.saved]
        saved = set(saved_by_forward(forward, num_outputs))
        results = user_outputs(forward.graph).items()
        self.saved_outputs = [index for index, node in results if view_root(node) in saved]
        gradients = gradient_nodes(backward.graph)
        again = (node.name for node in steps_of(backward.graph) if node not in gradients)
        smaller = "backward reads something smaller, or nothing"
        self._fates = dict.fromkeys(self._joint.values(), smaller) | self._tiled
        self._fates |= {self._joint[name]: RECOMPUTED for name in again if name in self._joint}
        for remark in reversed(self.record.remarks):
            is_traced = remark.pass_name in self._traced_passes  # Its names are another graph's.
            if remark.applied and not is_traced and remark.node in self._joint:
                self._fates[self._joint[remark.node]] = remark.reason

    def for_segments(self, equal: Sequence[Segment]) -> "Recorder":
        first = equal[0]
        whole = inputs_of(first.steps[0].graph)
        earlier = {whole[index] for index in self.place.activations}
        made = (i for i, n in enumerate(first.inputs) if n.op != "placeholder" or n in earlier)
        part = Recorder(self.place._replace(activations=tuple(made)), self.is_for_inductor)
        part._traced_passes = self._traced_passes
        self._parts |= dict.fromkeys(map(id, equal), (first, part))
        return part

    def was_chained(self, segments: Sequence[Segment]) -> None:
        stock, ours = [], []
        results = outputs(segments[0].steps[0].graph)
        self.saw_joint_stage = all(part.saw_joint_stage for _, part in self._parts.values())
        for segment in segments:
            compiled, part = self._parts[id(segment)]
            record = relocated(part.finish(), compiled, segment)
            self.record.remarks += record.remarks
            self.record.snapshots += record.snapshots if segment is compiled else []
            before = part.stock._replace(saved=record.saved_before, copies=record.copies_before)
            stock.append((segment, before))
            after = part.ours._replace(saved=record.saved_after, copies=record.copies_after)
            ours.append((segment, after))
            gone = (row for row in record.held_before if row.fate != KEPT)
            self._fates |= {identity_of(row): row.fate for row in gone}
            saved = {segment.outputs[i][0] for i in part.saved_outputs}
            self.saved_outputs += [i for i, node in enumerate(results) if node in saved]
        self.stock = chained(stock, as_one_graph=True)
        self.ours = chained(ours, as_one_graph=False)
        self.saved_by_segment = [usage.saved for _, usage in ours]

    def listener_for(self, chain: SegmentChain) -> OnPlan | None:
        self.chain = chain
        return self._on_plan

    def finish(self) -> GraphReport:
        return replace(
            self.record,
            saved_before=self._with_fates(self.stock.saved, self.ours.saved),
            saved_after=list(self.ours.saved),
            copies_before=self._with_fates(self.stock.copies, self.ours.copies),
            copies_after=list(self.ours.copies),
            live_before=self.stock.live,
            live_after=self.ours.live,
        )

    def _with_fates(
        self, before: Sequence[SavedTensor], after: Sequence[SavedTensor]
    ) -> list[SavedTensor]:
        never_made = f"never made, after {' and '.join(self._traced_passes)}"
        unmatched = Counter(map(identity_of, after))
        rows = []
        for row in before:
            identity = identity_of(row)
            fate = KEPT if unmatched[identity] > 0 else self._fates.get(identity, never_made)
            unmatched[identity] -= 1
            rows.append(replace(row, fate=fate))
        return rows


def identity_of(row: SavedTensor) -> Identity:
    return re.sub(r"_\d+$", "", row.node), row.source, row.module, row.shape, row.dtype
