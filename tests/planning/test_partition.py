import pytest
from torch import nn

import fxpasses
from fxpasses import _torch
from fxpasses.graph.joint import saved_by_forward
from fxpasses.graph.storage import is_view, view_root
from fxpasses.ops.registry import MULTIPLICATIONS
from fxpasses.passes.infra import context_of
from fxpasses.plan import SegmentPlan
from fxpasses.planning.partition import Partition
from fxpasses.transforms.tags import tag_for_partitioner

from ..helpers import aten, check_backend, leaves


class Rebuild(fxpasses.Pass):
    """Rebuilds views, and the forward operators of these kinds."""

    stage = "joint"

    def __init__(self, kinds):
        self.kinds = kinds

    def rewrite(self, graph_module):
        context = context_of(graph_module)
        _torch.partitioner.prepare_for_partition(graph_module)
        joint = context.joint(graph_module)
        rebuilt = [n for n in graph_module.graph.nodes if is_view(n) or n.target in self.kinds]
        plan = SegmentPlan(frozenset(node.name for node in rebuilt))
        self.plan = Partition(joint, plan, context.ownership(graph_module))
        tag_for_partitioner(self.plan)
        return True


class Halves(fxpasses.Pass):
    stage = "split"

    def rewrite(self, graph_module):
        context = context_of(graph_module)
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
    assert {node.target for node in plan.recomputed if not is_view(node)} == set(kinds)
    ordered = [node.name for node in plan.order]
    assert ordered == [name for name in halves.backward if name in ordered]


def test_multiplications_of_convolutions_matmuls_and_attention():
    class Count(fxpasses.Pass):
        stage = "joint"

        def rewrite(self, graph_module):
            counts.extend(filter(None, map(MULTIPLICATIONS, graph_module.graph.nodes)))
            return False

    def model(x, weight):
        y = nn.functional.conv2d(x, weight)
        return nn.functional.scaled_dot_product_attention(y, y, y)

    counts = []
    fxpasses.explain(model, leaves((2, 3, 16, 16), (5, 3, 1, 1)), passes=[Count()])
    convolution, scores = 2 * 5 * 16 * 16 * 3, 2 * 5 * 16 * 16 * 16
    assert counts == [convolution, 2 * scores, 5 * scores, 2 * convolution]
