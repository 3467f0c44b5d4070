"""Peak memory and step time of CLIP's loss as the batch grows, beside tiles written by hand."""

import argparse
from collections.abc import Callable
from pathlib import Path

import matplotlib as mpl
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch.utils.checkpoint import checkpoint

from .chart import BLUE, GREY, ORANGE
from .measure import MIB, memory, time_ratios
from .table import Table

WIDTH, TILES = 64, 16
BY_HAND = f"{TILES} checkpointed tiles, by hand"
STYLES = {
    "eager": ("o", GREY),
    "Inductor": ("s", GREY),
    BY_HAND: ("o", ORANGE),
    "fxpasses": ("D", BLUE),
}

Point = tuple[float, float]  # The peak in MiB, and the time over that of tiles by hand.


def as_written(images: torch.Tensor, texts: torch.Tensor) -> torch.Tensor:
    scores, own = images @ texts.T, torch.arange(len(images))
    return F.cross_entropy(scores, own) + F.cross_entropy(scores.T, own)


def by_hand(images: torch.Tensor, texts: torch.Tensor) -> torch.Tensor:
    def part(rows: torch.Tensor, others: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(rows @ others.T, own, reduction="sum")

    parts = [
        checkpoint(part, first[own], second, own, use_reentrant=False)
        for first, second in ((images, texts), (texts, images))
        for own in torch.arange(len(images)).chunk(TILES)
    ]
    return torch.stack(parts).sum() / len(images)


def compare(pairs: int, rounds: int) -> dict[str, Point]:
    """Raises unless all gradients are eager's."""
    torch.compiler.reset()
    torch.manual_seed(0)
    args = [(torch.randn(pairs, WIDTH) / 2).requires_grad_() for _ in range(2)]
    compiled = torch.compile(as_written), torch.compile(as_written, backend="fxpasses")
    losses = dict(zip(STYLES, (as_written, compiled[0], by_hand, compiled[1]), strict=True))

    def step(name: str) -> Callable[[], tuple[torch.Tensor, ...]]:
        return lambda: torch.autograd.grad(losses[name](*args), args)

    def peak(name: str) -> float:
        args[0].grad = args[1].grad = None
        return memory(lambda: losses[name](*args)).peak / MIB

    expected, *others = (step(name)() for name in losses)
    torch.testing.assert_close(others, [expected] * len(others), rtol=1e-4, atol=1e-7)
    times = time_ratios({name: step(name) for name in losses}, BY_HAND, rounds)
    return {name: (peak(name), times[name]) for name in losses}


def draw(results: dict[int, dict[str, Point]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    peaks, times = figure.subplots(1, 2)
    for index, axes in enumerate((peaks, times)):
        for name, (marker, colour) in STYLES.items():
            values = [points[name][index] for points in results.values()]
            axes.plot(list(results), values, marker=marker, color=colour, label=name)
        axes.set(xscale="log", xlabel="Pairs in the batch")
        axes.set_xticks(list(results), [f"{pairs:,}" for pairs in results])
        axes.grid(color="#e4e8ec")
        axes.spines[["top", "right"]].set_visible(False)
    peaks.set(yscale="log", ylabel="Peak memory, MiB")
    peaks.yaxis.set_major_formatter("{x:,.0f}")
    times.set(ylim=(0, None), ylabel="Step time, over that by hand")
    for axes in (peaks, times):
        axes.minorticks_off()
    figure.legend(*peaks.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fxpasses"}):
        figure.savefig(
            path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, nargs="+", default=[2048, 4096, 8192])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--chart", type=Path, nargs="*", default=[], help="an .svg or .png to write"
    )
    options = parser.parse_args()
    table = Table("Peak in MiB / time over that of tiles by hand.", ["Pairs", *STYLES])
    results = {}
    for pairs in options.pairs:
        results[pairs] = compare(pairs, options.rounds)
        table.add([pairs, *(f"{peak:.0f} / {time:.2f}" for peak, time in results[pairs].values())])
    for path in options.chart:
        draw(results, path)


if __name__ == "__main__":
    main()
