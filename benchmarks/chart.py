"""Draw peak memory against step time, from the results of `benchmarks.memory`."""

import argparse
import json
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .memory import OURS, SHARE_SAVED, cells, mean_ratios, ratios

BLUE, GREY, ORANGE = "#1465c0", "#59636e", "#c56a12"
# Each one's label, marker and colour.
PEERS = {
    "eager": ("eager", "o", GREY),
    "stock": ("Inductor", "s", GREY),
    "checkpointed": ("checkpointing, eager", "o", ORANGE),
    "checkpointed stock": ("checkpointing, Inductor", "s", ORANGE),
    "activation_memory_budget": (f"activation_memory_budget={SHARE_SAVED}", "^", "#2b8a3e"),
}


def draw(axes: Axes, title: str, points: dict[str, tuple[float, float]], size: int) -> None:
    for variant, (label, marker, colour) in PEERS.items():
        peak, time = points[variant]
        axes.plot(time, peak, marker, color=colour, markersize=size, label=label)
    peaks, times = zip(*(points[variant] for variant in OURS), strict=True)
    style = {"color": BLUE, "markersize": size - 1}
    axes.plot(times[0], peaks[0], "D", fillstyle="none", label="fxpasses, no budget", **style)
    axes.plot(
        times[1:],
        peaks[1:],
        "D-",
        label='fxpasses, within checkpointing\'s peak and "min"',
        **style,
    )
    axes.set_title(title, fontsize=size + 3)
    axes.set_ylim(0, 1.08 * max(peak for peak, _ in points.values()))
    axes.margins(x=0.1)
    axes.tick_params(labelsize=size + 2)
    axes.grid(color="#e4e8ec")
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("chart", type=Path, help="the .svg or .png to write")
    parser.add_argument("--prefix", default="deep_", help="of the models to draw")
    options = parser.parse_args()
    results = {k: v for path in options.results for k, v in json.loads(path.read_bytes()).items()}
    models = {name: found for name, found in results.items() if name.startswith(options.prefix)}
    figure = Figure(figsize=(11, 4.8), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=[4, 5])
    mean = left.subplots()
    means = mean_ratios(list(models.values()))
    print("Geometric mean:", " | ".join(cells(means)))
    draw(mean, f"Geometric mean of {len(models)} models", means, 8)
    mean.set(xlabel="Step time, over Inductor's", ylabel="Peak memory, over Inductor's")
    figure.legend(*mean.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    panels = right.subplots(2, -(-len(models) // 2), squeeze=False).flat
    for axes, (name, found) in zip(panels, models.items(), strict=False):
        draw(axes, name.removeprefix(options.prefix), ratios(found), 6)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fxpasses"}):
        figure.savefig(options.chart, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
