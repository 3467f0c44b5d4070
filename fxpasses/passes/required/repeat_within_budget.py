"""Give a segment options that hold less and take longer, for a budget to choose among."""

from collections import Counter

from torch.fx import GraphModule

from ... import config
from ...graph.builder import Builder
from ...graph.joint import outputs_at
from ...graph.nodes import aten, outputs
from ...graph.segments import Boundary
from ...graph.storage import view_root
from ...graph.values import bytes_of, tensor_nodes, value_of
from ...liveness.estimate import estimate_forward
from ...liveness.lifetimes import Profile
from ...liveness.segment_chain import Option, SegmentOptions
from ...ops.costs import Growth, time_of
from ...planning.split_graph import SplitGraph
from ...planning.strategies import options_of
from ...transforms import STRATEGIES
from ...transforms.recompute import rerun_of
from ...transforms.tile.resize import copied_as
from ..infra import Pass, context_of


class RepeatWithinBudget(Pass):
    """Work out the rest of a segment's frontier, in case a budget should demand it.

    1. Forward also saves anchors: the fewest bytes from which all the rest can be recomputed.
    2. Each option drops more of the rest, cheapest first. The last keeps the anchors alone.
    3. One more option runs the last one's large tensors in tiles, if its peak falls by that.
       Where attention takes much of the time, so does one that keeps attention's result.
    4. A recomputed dropout gets the mask or the generator's state that it had. So every choice is
       forward's, and scores are recomputed only together with their maxima and log-sum-exps.
    5. A recomputed operator reads a private copy of an input that backward does not read anyway.
    6. A gradient that is a slice is copied, or it would keep all of its base alive.
    7. At a graph break, an output that is also saved is returned as a copy, so it can be dropped.

    Writes, collectives and unregistered custom operators are never recomputed, and what the user's
    checkpoint policy saves is never dropped.
    """

    stage = "split"

    def rewrite(self, graph_module: GraphModule) -> bool:
        context = context_of(graph_module)
        is_compiled = context.compiler == "inductor"
        if graph_module is not context.root:
            return False
        if context.backward is None:
            live = estimate_forward(graph_module.graph, fuses=is_compiled)
            only = Option(time=time_of(graph_module), growth=Growth(graph_module))
            context.options = SegmentOptions(Profile(live.forward_lives), [only])
            return False
        count = len(outputs(graph_module.graph)[context.num_forward_outputs :])
        _copy_partial_views(context.backward)
        if context.graph_break is not None:
            _copy_saved_outputs(graph_module, count, context.boundary)
        halves = graph_module, context.backward
        graph = SplitGraph(halves, count, context.boundary, is_compiled=is_compiled)
        context.options = options = options_of(graph, STRATEGIES)
        options.rerun = rerun_of(graph, options.frontier[-1], STRATEGIES)
        for node, reason in graph.remarks:
            self.remark(node, reason)
        if len(options.frontier) == 1:
            self.remark(None, "backward can recompute nothing more here", applied=False)
        return True


def _copy_partial_views(backward: GraphModule) -> None:
    output = backward.graph.output_node()
    for node in tensor_nodes(output.all_input_nodes):
        if bytes_of(view_root(node)) > bytes_of(node) + config.NEGLIGIBLE_BYTES:
            output.replace_input_with(node, copied_as(Builder(output, origin=node), node, node))
    backward.recompile()


def _copy_saved_outputs(forward: GraphModule, num_saved: int, boundary: Boundary) -> None:
    results, output = outputs(forward.graph), forward.graph.output_node()
    first, own = len(results) - num_saved, outputs_at(forward.graph, boundary.own_outputs)
    roots = Counter(map(view_root, tensor_nodes(results[:first])))
    for index, node in enumerate(results[:first]):
        is_alone = roots[node] == 1 and node.op == "call_function" and node not in own
        is_large = is_alone and bytes_of(node) > config.NEGLIGIBLE_BYTES
        if is_large and node in results[first:] and value_of(node).is_floating_point():
            results[index] = Builder(output, origin=node).call(aten.clone.default, node)
    output.args = (tuple(results),)
    forward.recompile()
