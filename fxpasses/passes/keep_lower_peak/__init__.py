"""Decide, with the whole step in view, on the rewrites that the traced stage has offered."""

import dataclasses
from collections.abc import Collection

from torch.fx import GraphModule

from ... import _torch
from ...graph.nodes import data_operands
from ...memory.live_bytes import Estimate, estimate
from ...memory.plan import stocks_plan
from ...memory.step import planned_step
from ...memory.stock import Stock
from ...memory.tags import save_private_copy
from ...pipeline import JointContext, JointPass
from .forms import keep_forms, sites


class KeepLowerPeak(JointPass):
    """Take each offered form unless the model of memory says that it raises the peak.

    The remarks go under the name of the pass that made the offer.
    """

    def applies(self, graph_module: GraphModule, context: JointContext) -> bool:
        return graph_module is context.root and bool(context.offers)

    def run(self, graph_module: GraphModule, context: JointContext) -> bool:
        found, stock = sites(graph_module), context.stock
        taken = _worth_taking(graph_module, found, context) if found and stock else found
        for site in found:
            remark = context.offers[site].if_taken
            if site not in taken:
                reason = f"doing without {context.offers[site].left_out} would raise the peak"
                remark = dataclasses.replace(remark, applied=False, reason=reason)
            context.remarks.append(remark)
        keep_forms(graph_module, taken)
        if stock is not None and taken:
            _protect_operands(graph_module, context, stock)
        return bool(found)


def _worth_taking(graph_module: GraphModule, found: list[int], context: JointContext) -> list[int]:
    def judged(offered: Collection[int]) -> Estimate:
        assert context.stock is not None
        trial = _torch.graphs.copy_graph_module(graph_module)
        keep_forms(trial, offered)
        return estimate(planned_step(stocks_plan(context.joint(trial), context.stock), packs=False))

    taken: list[int] = []
    lowest = judged(taken)
    for site in found:
        trial = judged([*taken, site])
        if not trial.exceeds(lowest):
            taken, lowest = [*taken, site], min(lowest, trial, key=lambda each: each.peak)
    return taken


def _protect_operands(graph_module: GraphModule, context: JointContext, stock: Stock) -> None:
    """An offered form may repeat forward's work in backward, on tensors that are the caller's."""
    ownership = context.ownership(graph_module)
    for node in context.joint(graph_module).backward:
        for operand in data_operands(node) if node.name not in stock.names else ():
            if not ownership.may_read(node, operand):
                save_private_copy(operand, [node])
