"""The time of `explain` beside the first step of stock `aot_eager`, and the size of its page."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers as hf
from tabulate import tabulate

import fxpasses

from .measure import in_new_process
from .workloads import image_classifier, language_model

MODELS = {
    "gpt2": lambda: language_model(hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False))),
    "resnet": lambda: image_classifier(hf.ResNetForImageClassification(hf.ResNetConfig()), 8),
}


def first_step(name: str) -> float:
    function, args, _ = MODELS[name]()
    start = time.perf_counter()
    out = torch.compile(function, backend="aot_eager")(*args)
    (out[0] if isinstance(out, tuple) else out).backward()
    return time.perf_counter() - start


def explained(name: str, page: Path) -> float:
    function, args, _ = MODELS[name]()
    start = time.perf_counter()
    report = fxpasses.explain(function, args)
    text = str(report)
    seconds = time.perf_counter() - start
    report.save(page)
    page.with_suffix(".txt").write_text(text)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--pages", type=Path, help="a folder to keep the reports in")
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in MODELS:
            page = (options.pages or Path(scratch)) / f"{name}.html"
            pairs = [
                (in_new_process(first_step, name), in_new_process(explained, name, page))
                for _ in range(options.rounds)
            ]
            ratio = statistics.median(ours / peer for peer, ours in pairs)
            seconds = map(statistics.median, zip(*pairs, strict=True))
            rows.append([name, *seconds, ratio, page.stat().st_size / 1e6])
    headers = ["Model", "aot_eager, s", "explain, s", "Ratio", "Page, MB"]
    print(tabulate(rows, headers, tablefmt="github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
