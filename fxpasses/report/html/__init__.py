"""A report as one page that needs no other file."""

import functools
import html
from importlib import resources
from typing import Any

from .. import folding, summary
from ..data import GraphReport
from .chart import Chart, TradeoffChart
from .diffs import diffs

MOST_MODULES = 16


def render(graphs: list[GraphReport]) -> str:
    modules = summary.bytes_by_module(graphs)
    if len(modules) > MOST_MODULES + 1:
        rest = [pair for _, pair in modules[MOST_MODULES:]]
        total = summary.Pair(sum(pair.before for pair in rest), sum(pair.after for pair in rest))
        modules[MOST_MODULES:] = [(f"{len(rest)} others", total)]
    stock, ours = summary.curves(graphs)
    plan = summary.plan_of(graphs)
    return _template().render(
        graphs=graphs,
        totals=summary.totals(graphs),
        chart=Chart(stock, ours) if stock.peak[1] else None,
        plan=plan,
        verdict=plan and summary.verdict(plan),
        curve=plan and TradeoffChart(plan),
        modules=modules,
        largest_module=max((size for _, pair in modules for size in pair), default=0) or 1,
        groups=folding.tensor_groups(graphs, across_shapes=False),
        remarks=folding.remark_rows(graphs, across_places=False),
        diffs=diffs(graphs),
    )


def render_framed(graphs: list[GraphReport]) -> str:
    """For a notebook. The frame keeps the page's styles and script apart from the notebook's."""
    return (
        '<iframe title="fxpasses report" sandbox="allow-scripts" '
        f'style="width:100%;height:48rem;border:0" srcdoc="{html.escape(render(graphs))}"></iframe>'
    )


@functools.cache
def _template() -> Any:
    import jinja2  # Slow to import, and only needed here.

    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["bytes"] = summary.format_bytes
    return environment.from_string(
        resources.files(__name__).joinpath("page.html").read_text("utf-8")
    )
