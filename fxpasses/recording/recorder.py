"""One graph's report, gathered as the graph passes through the stages."""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from .. import _torch
from ..graph.halves import gradient_nodes, saved_by_forward
from ..graph.nodes import outputs, tensor_of
from ..graph.segments import Segment
from ..graph.storage import view_root
from ..memory.agenda import Agenda
from ..memory.budget import Budget
from ..memory.course import Course
from ..passes.chunk_cross_entropy import ChunkCrossEntropy
from ..passes.recompute_cheap_activations import REBUILT
from ..pipeline import Context, JointContext, TracedContext, name_of
from ..pipeline.base import is_builtin
from ..report import GraphReport, SavedTensor
from ..report.data import KEPT
from .chained import chained, relocation
from .pass_log import PassLog
from .places import Place
from .usage import Usage, row_of, usage_of

# What tells a tensor in two traces of one program, whose nodes are numbered differently.
Identity = tuple[str, ...]


class Recorder(PassLog):
    """Nested regions are split first, so the outermost graph has the last word."""

    def __init__(
        self,
        place: Place,
        is_for_inductor: bool,
        on_plan: Callable[[Agenda, Budget], None] = lambda agenda, budget: None,
    ) -> None:
        super().__init__(GraphReport(""))
        self.place, self.is_for_inductor, self._on_plan = place, is_for_inductor, on_plan
        self.course: Course | None = None
        self.saved_by_segment: list[Sequence[SavedTensor]] = []
        self.saw_joint_stage = False
        # After some passes on Dynamo's graph, stock's figures take a trace of their own.
        self.lost_stocks_graph = False
        self.stock = self.ours = Usage()
        self.saved_outputs: list[int | None] = []  # Among Dynamo's outputs.
        self._traced_passes: list[str] = []  # Those that changed Dynamo's graph.
        self._joint: dict[str, Identity] = {}
        self._fates: dict[Identity, str] = {}
        self._chunked: dict[Identity, str] = {}
        # By a segment's id: the one that was compiled for it, and who watched that.
        self._parts: dict[int, tuple[Segment, Recorder]] = {}

    def stage_starts(self, context: Context) -> None:
        super().stage_starts(context)
        if isinstance(context, JointContext) and context.root is not None:
            self.saw_joint_stage = True
            self._joint = _identities(context.root.graph.nodes) if context.stock else {}

    def pass_ran(self, item: object, modified: bool, context: Context) -> None:
        super().pass_ran(item, modified, context)
        if modified and isinstance(context, TracedContext):
            self._traced_passes.append(name_of(item))
            self.lost_stocks_graph |= context.changed_gradients or not is_builtin(item)
        elif isinstance(item, ChunkCrossEntropy) and modified and context.root is not None:
            names = {node.name for node in context.root.graph.nodes}
            gone = [self._joint.pop(name) for name in self._joint.keys() - names]
            self._chunked = dict.fromkeys(gone, f"never made, after {name_of(item)}")

    def was_split(self, forward: GraphModule, backward: GraphModule, context: JointContext) -> None:
        assert context.stock is not None
        num_outputs = context.stock.num_outputs
        self.stock, self.ours = (
            usage_of(pair, num_outputs, context.boundary, self.place, self.is_for_inductor)
            for pair in (context.stock.pair, (forward, backward))
        )
        self.saved_by_segment = [self.ours.saved]
        saved = set(saved_by_forward(forward, num_outputs))
        results = zip(
            _torch.tracing.user_output_indices(forward.graph), outputs(forward.graph), strict=False
        )
        self.saved_outputs = [
            i for i, n in results if isinstance(n, Node) and view_root(n) in saved
        ]
        gradients = gradient_nodes(backward.graph)
        repeated = (n for n in backward.graph.nodes if n.op != "placeholder" and n not in gradients)
        smaller = "backward reads something smaller, or nothing"
        self._fates = dict.fromkeys(self._joint.values(), smaller) | self._chunked
        self._fates |= {
            self._joint[node.name]: REBUILT for node in repeated if node.name in self._joint
        }
        for remark in reversed(self.record.remarks):
            is_traced = remark.pass_name in self._traced_passes  # Its names are another graph's.
            if remark.applied and not is_traced and remark.node in self._joint:
                self._fates[self._joint[remark.node]] = remark.reason

    def for_segments(self, equal: Sequence[Segment]) -> "Recorder":
        first = equal[0]
        whole = first.steps[0].graph.find_nodes(op="placeholder")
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
            moved: Callable[[Any], Any] = relocation(compiled, segment)
            record = part.finish()
            self.record.remarks += map(moved, record.remarks)
            self.record.snapshots += record.snapshots if segment is compiled else []
            before = [
                list(map(moved, rows)) for rows in (record.saved_before, record.copies_before)
            ]
            after = [list(map(moved, rows)) for rows in (record.saved_after, record.copies_after)]
            stock.append((segment, part.stock._replace(saved=before[0], copies=before[1])))
            ours.append((segment, part.ours._replace(saved=after[0], copies=after[1])))
            self._fates |= {
                identity_of(r): r.fate for rows in before for r in rows if r.fate != KEPT
            }
            saved = {segment.outputs[i][0] for i in part.saved_outputs if i is not None}
            self.saved_outputs += [i for i, node in enumerate(results) if node in saved]
        self.stock = chained(stock, as_one_graph=True)
        self.ours = chained(ours, as_one_graph=False)
        self.saved_by_segment = [usage.saved for _, usage in ours]

    def has_course(self, course: Course) -> None:
        self.course = course

    def was_planned(self, agenda: Agenda, budget: Budget) -> None:
        self._on_plan(agenda, budget)

    def finish(self) -> GraphReport:
        return dataclasses.replace(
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
            rows.append(dataclasses.replace(row, fate=fate))
        return rows


def identity_of(row: SavedTensor) -> Identity:
    return re.sub(r"_\d+$", "", row.node), row.source, row.module, row.shape, row.dtype


def _identities(nodes: Iterable[Node]) -> dict[str, Identity]:
    return {node.name: identity_of(row_of(node)) for node in nodes if tensor_of(node) is not None}
