"""The page, in a headless Chromium."""

import dataclasses
import os
import shutil

import pytest
import torch
from torch import nn

import fxpasses
from fxpasses.passes.infra.context import Remark
from fxpasses.report.data import GraphReport, Share, Snapshot, StepPlan, Tradeoff

from .test_report import FULL

ATTACK = "</script></pre>\"'><img src=x onerror=window.hacked=1><script>window.hacked=1</script>"


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    if path is None and "CI" not in os.environ:
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-quic", "--disable-gpu"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report offline. The page must ask for nothing else, and log no error."""
    page, requests, errors = browser.new_page(offline=True), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", errors.append)
    page.on("console", lambda message: errors.append(message.text))

    def open_page(report, in_notebook=False):
        path = tmp_path / "r.html"
        if in_notebook:
            path.write_text(f"<meta charset=utf-8>{report._repr_html_()}", "utf-8")
        else:
            report.save(path)
        page.goto(path.as_uri())
        return page.frames[-1]

    yield open_page
    page.close()
    assert (len(requests), errors) == (1, [])


@pytest.mark.parametrize("in_notebook", [False, True])
def test_a_real_report(show, in_notebook):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.AvgPool2d(2), nn.Conv2d(8, 8, 1))
    page = show(fxpasses.explain(model, (torch.randn(4, 3, 32, 32),)), in_notebook)
    assert "160.0 KiB → 36.0 KiB" in page.inner_text("#totals")
    assert page.locator("#chart polyline").count() == 2
    peaks = page.locator("#chart .peak").all_text_contents()
    assert [text.split()[:2] for text in peaks] == [["Inductor", "peak"], ["fxpasses", "peak"]]
    assert page.locator("#modules .bars").count() > 0

    page.click("#diffs summary:has-text('PruneSavedInputs')")
    assert "new_empty" in page.locator("#diffs .added:visible").first.inner_text()
    changed = set(page.locator("#diffs summary b").all_inner_texts())
    assert changed >= {"RecomputeCheapActivations", "PackSavedTensors", "SaveOriginalWeights"}


def test_the_filter(show):
    remarks = [
        Remark("Prune", True, "reads only metadata", "net.py:3", "pool", "a"),
        Remark("Prune", False, "needs the values", "net.py:4", "conv", "b"),
        Remark("Pack", True, "one bit", "net.py:5", "relu", "c"),
    ]
    page = show(fxpasses.Report([GraphReport("g", remarks)]))
    rows = page.locator("#remarks tbody tr:visible")
    assert rows.count() == 3
    page.fill("#filter", "PRUNE net.py")
    assert rows.count() == 2
    page.select_option("#outcome", "declined")
    assert "needs the values" in rows.inner_text()
    assert page.inner_text("#matches") == "1 of 3 rows"


def with_text(value, text):
    if dataclasses.is_dataclass(value):
        return type(value)(**{k: with_text(v, text) for k, v in vars(value).items()})
    if isinstance(value, list):
        return [with_text(item, text) for item in value]
    return text + value if isinstance(value, str) else value


@pytest.mark.parametrize("in_notebook", [False, True])
def test_names_and_source_stay_text(show, in_notebook):
    page = show(with_text(FULL, ATTACK), in_notebook)
    assert page.evaluate("window.hacked") is None
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    for part in ("#graphs", "#modules", "#tensors", "#remarks", "#diffs"):
        assert ATTACK in page.text_content(part)


def test_an_empty_report(show):
    assert "No pass changed a graph" in show(fxpasses.Report()).inner_text("#diffs")


def test_a_huge_diff_is_cut(tmp_path):
    after = "\n".join(f"node_{i} = add(node_{i - 1}, 1)" for i in range(200_000))
    snapshots = [Snapshot("Grow", "joint", "", after)]
    fxpasses.Report([GraphReport("g", snapshots=snapshots)]).save(tmp_path / "r.html")
    assert (tmp_path / "r.html").stat().st_size < 2 * 2**20
    assert "more lines are left out" in (tmp_path / "r.html").read_text("utf-8")


def test_the_curve_of_a_budget(show):
    ways = (Tradeoff(2**20, 1.3), Tradeoff(2**21, 1.1), Tradeoff(2**22, 1.0))
    plan = StepPlan(3 * 2**20, ways[1], ways, ATTACK, (Share(ATTACK, 2**21),))
    page = show(fxpasses.Report([GraphReport("graph", plan=plan)]))
    assert "Budget 3.0 MiB: fits in 2.0 MiB, at 1.10" in page.inner_text("#verdict")
    dots = [dot.bounding_box() for dot in page.locator("#tradeoffs circle").all()]
    assert dots[0]["x"] > dots[1]["x"] > dots[2]["x"]
    assert dots[0]["y"] > dots[1]["y"] > dots[2]["y"]
    assert ATTACK in page.text_content("#at-peak")
