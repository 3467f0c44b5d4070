"""How a pipeline is watched."""

from collections.abc import Sequence

from torch.fx import GraphModule

from ..graph.segments import Segment
from ..memory.agenda import Agenda
from ..memory.budget import Budget
from ..memory.course import Course
from .context import Context, JointContext


class Observer:
    """Is told of each step, and changes nothing. The graph at hand is `context.root`."""

    def stage_starts(self, context: Context) -> None:
        pass

    def pass_ran(self, item: object, modified: bool, context: Context) -> None:
        pass

    def stage_ends(self, context: Context) -> None:
        pass

    def was_split(self, forward: GraphModule, backward: GraphModule, context: JointContext) -> None:
        """Called with both halves as the compiler will get them."""

    def for_segments(self, equal: Sequence[Segment]) -> "Observer":
        """Who watches the later stages of the first of these, which stands for all."""
        return self

    def was_chained(self, segments: Sequence[Segment]) -> None:
        """Called when every segment has been compiled."""

    def has_course(self, course: Course) -> None:
        """Called under a budget, when the whole graph has been compiled."""

    def was_planned(self, agenda: Agenda, budget: Budget) -> None:
        """Called before each run of the graph under a budget, with the step so far."""
