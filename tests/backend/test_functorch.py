import torch
from functorch.compile import aot_function, aot_module, make_boxed_func
from torch import nn

import fxpasses

from .. import view_cases
from ..helpers import assert_same_step, frozen, leaves


def options(graphs):
    def keep(graph_module, inputs):
        graphs.append(graph_module)
        return make_boxed_func(graph_module)

    return {
        "fw_compiler": keep,
        "partition_fn": fxpasses.partition,
        "decompositions": fxpasses.decompositions(),
    }


def test_decompositions_mend_a_backward():
    function, reference, args = view_cases.transposed_gradient()
    assert_same_step(aot_function(function, **options([])), reference, args)


def test_partition_saves_no_unread_input():
    model = nn.Sequential(frozen(nn.Conv2d(3, 4, 3)), nn.BatchNorm2d(4).eval(), nn.AvgPool2d(2))
    graphs = []
    assert_same_step(
        aot_module(frozen(model, "1.bias"), **options(graphs)), model, leaves((7, 3, 8, 8))
    )
    inputs = graphs[1].graph.find_nodes(op="placeholder")
    batched = [n.name for n in inputs if n.meta["val"].shape[:1] == torch.Size([7])]
    assert batched == ["tangents_1"]
