"""How a pipeline is watched."""

from torch.fx import GraphModule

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
