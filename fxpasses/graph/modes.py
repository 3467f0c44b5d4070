"""The grad mode and the autocast regions that Dynamo's graph enters and leaves."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch.fx import Node

from .. import _torch


class Modes(NamedTuple):
    has_gradients: bool
    autocasts: tuple[Node, ...] = ()  # The calls that entered them, outermost first.


def changes_modes(node: Node) -> bool:
    return node.target in (_torch.set_grad_enabled, _torch.enter_autocast, _torch.exit_autocast)


def modes_before(steps: Iterable[Node]) -> Iterator[Modes]:
    """For each step, given that the graph starts in the present grad mode."""
    modes = Modes(torch.is_grad_enabled())
    for node in steps:
        yield modes
        if node.target is _torch.set_grad_enabled:
            modes = modes._replace(has_gradients=bool(node.args[0]))
        elif node.target is _torch.enter_autocast:
            modes = modes._replace(autocasts=(*modes.autocasts, node))
        elif node.target is _torch.exit_autocast:
            modes = modes._replace(autocasts=modes.autocasts[:-1])
