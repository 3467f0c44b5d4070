import pytest
from torch import nn

import fxpasses
from fxpasses import _torch
from fxpasses.graph.halves import saved_by_forward
from fxpasses.graph.storage import is_view, view_root
from fxpasses.memory.costs import multiplications
from fxpasses.memory.plan import plan_for
from fxpasses.memory.tags import tag_for_partitioner
from fxpasses.pipeline import JointPass, SplitPass

from ..helpers import aten, check_backend, leaves


class Rebuild(JointPass):
    """Rebuilds views, and the forward operators of these kinds."""

    def __init__(self, kinds):
        self.kinds = kinds

    def run(self, graph_module, context):
        _torch.partitioner.prepare_for_partition(graph_module)
        joint = context.joint(graph_module)
        rebuilt = [n for n in graph_module.graph.nodes if is_view(n) or n.target in self.kinds]
        self.plan = plan_for(joint, rebuilt, context.ownership(graph_module))
        tag_for_partitioner(self.plan)
        return True


class Halves(SplitPass):
    def run(self, graph_module, context):
        if context.backward is not None:
            self.saved = saved_by_forward(graph_module, context.num_forward_outputs)
            self.backward = [node.name for node in context.backward.graph.nodes]
        return False


SIN, EXP = aten.sin.default, aten.exp.default


@pytest.mark.parametrize("kinds", [[], [EXP], [SIN, EXP], [SIN, EXP, aten.cos.default]])
def test_the_partitioner_follows_any_plan(kinds):
    planner, halves = Rebuild(kinds), Halves()
    args = leaves((8, 4), (4, 4), (4, 4))
    check_backend(lambda x, v, w: ((x @ v).sin().exp() @ w).sum(), args, passes=[planner, halves])
    plan = planner.plan
    assert {node.name for node in halves.saved} == {view_root(node).name for node in plan.saved}
    assert {node.target for node in plan.rebuilt if not is_view(node)} == set(kinds)
    ordered = [node.name for node in plan.order]
    assert ordered == [name for name in halves.backward if name in ordered]


def test_multiplications_of_convolutions_matmuls_and_attention():
    class Count(JointPass):
        def run(self, graph_module, context):
            counts.extend(filter(None, map(multiplications, graph_module.graph.nodes)))
            return False

    def model(x, weight):
        y = nn.functional.conv2d(x, weight)
        return nn.functional.scaled_dot_product_attention(y, y, y)

    counts = []
    fxpasses.explain(model, leaves((2, 3, 16, 16), (5, 3, 1, 1)), passes=[Count()])
    convolution, scores = 2 * 5 * 16 * 16 * 3, 2 * 5 * 16 * 16 * 16
    assert counts == [convolution, 2 * scores, 5 * scores, 2 * convolution]
