"""The passes' remarks, and the graph on both sides of each pass that changed it."""

from torch.fx import Node

from ..graph.listing import listing
from ..passes import ContiguousBeforeView
from ..passes.contiguous_before_view.tracing import is_traced_copy
from ..pipeline import Context, Observer, SplitContext, name_of
from ..report import GraphReport, Snapshot


class PassLog(Observer):
    def __init__(self, record: GraphReport) -> None:
        self.record = record
        self._before = ""
        # The copies made while tracing count as the work of the pass that supplied the rule.
        self._hides_copies = True

    def stage_starts(self, context: Context) -> None:
        self._hides_copies = True
        self._before = self._listing(context)

    def pass_ran(self, item: object, modified: bool, context: Context) -> None:
        self._hides_copies &= not isinstance(item, ContiguousBeforeView)
        if modified and (after := self._listing(context)) != self._before:
            self.record.snapshots.append(
                Snapshot(name_of(item), context.stage, self._before, after)
            )
            self._before = after

    def stage_ends(self, context: Context) -> None:
        self.record.remarks += context.remarks

    def _listing(self, context: Context) -> str:
        def hide(node: Node) -> bool:
            return self._hides_copies and is_traced_copy(node)

        # A pass on a forward graph may change its other half too.
        halves = context.root, context.backward if isinstance(context, SplitContext) else None
        return "\n# backward\n".join(listing(half, hide) for half in halves if half is not None)
