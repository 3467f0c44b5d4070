"""Layouts that Inductor will choose and that example strides do not show."""

from torch.fx import GraphModule

from .. import _torch


def runs_channels_last(graph_module: GraphModule) -> bool:
    """Whether Inductor will run this training graph's 2-D convolutions channels-last."""
    return _torch.GraphLowering.decide_layout_opt(graph_module, is_inference=False)
