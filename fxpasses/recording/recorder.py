"""One graph's report, gathered as the graph passes through the stages."""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from torch.fx import GraphModule, Node

from .. import _torch
from ..analysis.nodes import outputs, tensor_of
from ..analysis.saved import REBUILT, gradient_nodes, saved_by_forward, view_root
from ..report import GraphReport, SavedTensor
from ..report.data import KEPT
from .usage import Usage, row_of, usage_of

# What tells a tensor in two traces of one program, whose nodes are numbered differently.
Identity = tuple[str, ...]


@dataclass
class Recorder:
    """Nested regions are split first, so the outermost graph has the last word."""

    activations: Collection[int]  # The inputs that an earlier graph computed.
    is_for_inductor: bool
    compares: bool = True  # Whether to measure the graph without the passes too.
    record: GraphReport = field(default_factory=lambda: GraphReport(""))
    traced_passes: list[str] = field(default_factory=list)  # Those that changed Dynamo's graph.
    stock: Usage = field(default_factory=Usage)
    ours: Usage = field(default_factory=Usage)
    saved_outputs: list[int | None] = field(default_factory=list)  # Among Dynamo's outputs.
    _joint: dict[str, Identity] = field(default_factory=dict)
    _untouched: GraphModule | None = None
    _rebuilt: set[Identity] = field(default_factory=set)

    def before_passes(self, joint: GraphModule) -> None:
        if self.compares:
            self._joint = _identities(joint.graph.nodes)
            self._untouched = None if self.traced_passes else _torch.copy_graph_module(joint)

    def after_passes(
        self,
        forward: GraphModule,
        backward: GraphModule,
        num_outputs: int,
        split: Callable[[GraphModule], tuple[GraphModule, GraphModule]],
    ) -> None:
        if self._untouched is not None:
            with _torch.on_this_rank_alone():
                self.stock = self._usage(*split(self._untouched), num_outputs)
            self._untouched = None
        self.ours = self._usage(forward, backward, num_outputs)
        saved = set(saved_by_forward(forward, num_outputs))
        results = zip(
            _torch.user_output_indices(forward.graph), outputs(forward.graph), strict=False
        )
        self.saved_outputs = [
            i for i, n in results if isinstance(n, Node) and view_root(n) in saved
        ]
        gradients = gradient_nodes(backward.graph)
        repeated = (n for n in backward.graph.nodes if n.op != "placeholder" and n not in gradients)
        self._rebuilt = {self._joint[node.name] for node in repeated if node.name in self._joint}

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

    def _usage(self, forward: GraphModule, backward: GraphModule, num_outputs: int) -> Usage:
        return usage_of(forward, backward, num_outputs, self.activations, self.is_for_inductor)

    def _with_fates(
        self, before: Sequence[SavedTensor], after: Sequence[SavedTensor]
    ) -> list[SavedTensor]:
        fates = dict.fromkeys(self._joint.values(), "backward reads something smaller, or nothing")
        fates |= dict.fromkeys(self._rebuilt, REBUILT)
        for remark in reversed(self.record.remarks):
            is_traced = remark.pass_name in self.traced_passes  # Its names are another graph's.
            if remark.applied and not is_traced and remark.node in self._joint:
                fates[self._joint[remark.node]] = remark.reason
        never_made = f"never made, after {' and '.join(self.traced_passes)}"
        unmatched = Counter(map(_identity, after))
        rows = []
        for row in before:
            identity = _identity(row)
            fate = KEPT if unmatched[identity] > 0 else fates.get(identity, never_made)
            unmatched[identity] -= 1
            rows.append(dataclasses.replace(row, fate=fate))
        return rows


def _identity(row: SavedTensor) -> Identity:
    return re.sub(r"_\d+$", "", row.node), row.source, row.module, row.shape, row.dtype


def _identities(nodes: Iterable[Node]) -> dict[str, Identity]:
    return {node.name: _identity(row_of(node)) for node in nodes if tensor_of(node) is not None}
