import dataclasses

import pytest

from fxpasses import Report
from fxpasses.passes.infra.context import Remark
from fxpasses.report.data import GraphReport, SavedTensor

from .test_report import FULL, REPORT

LONG = "model.encoder.stages.{}.layers.{}.feed_forward.intermediate_activation"


@pytest.fixture
def screen(monkeypatch):
    def resize(columns, lines):
        monkeypatch.setattr("sys.stdout.isatty", lambda: True)
        monkeypatch.setenv("COLUMNS", str(columns))
        monkeypatch.setenv("LINES", str(lines))

    return resize


def tensor(module, width=8, fate="made by mm", source="net.py:7"):
    return SavedTensor(
        "mm", f"[{width}]", (width,), "float32", 4 * width, "mm", source, module, fate
    )


def row_with(text, report):
    (row,) = [line for line in str(report).splitlines() if text in line]
    return row.split()


def test_equal_remarks_fold():
    remarks = [Remark("P", True, "why", "net.py:7", f"layers.{i}.act", "n") for i in range(12)]
    row = row_with("why", Report([GraphReport("g", remarks)]))
    assert row == ["12", "P", "made", "net.py:7", "layers.*.act", "why"]


def test_equal_layers_fold_across_graphs_and_keep_the_numbers_they_share():
    graphs = [GraphReport("block", saved_after=[tensor(f"{i}.mlp.0")]) for i in range(3)]
    row = row_with("float32", Report(graphs))
    assert row == ["96", "B", "3", "float32[8]", "*.mlp.0", "net.py:7", "mm", "1-3"]
    assert "Graph 1-3: block" in str(Report(graphs))


def test_each_tensor_stands_under_its_fate():
    lines = str(FULL).splitlines()
    row = lines[lines.index("No longer saved, 4.0 KiB: rebuilt") + 1]
    assert row.split() == ["4.0", "KiB", "1", "float32[s0=2,", "512]", "layers.0", "net.py:7", "mm"]
    assert "Saved, 128 B: packed" in lines


def test_a_report_without_fates_still_lists_both_sides():
    assert {"No longer saved, 4.0 KiB", "Saved, 128 B"} < set(str(REPORT).splitlines())


def test_an_expression_keeps_its_commas():
    saved = dataclasses.replace(tensor("a"), shape="[Max(1, s0), 3]", example_shape=(5, 3))
    assert "float32[Max(1,s0)=5, 3]" in str(Report([GraphReport("g", saved_after=[saved])]))


@pytest.mark.parametrize(("columns", "lines"), [(80, 24), (120, 40), (200, 60)])
def test_a_large_report_fits_the_screen_and_keeps_the_largest(screen, columns, lines):
    graphs = [
        GraphReport(
            f"part {n}",
            [Remark("RecomputeCheapActivations", True, f"{n} " * 60, "a_long_name.py:1", "", "")],
            saved_after=[
                tensor(LONG.format(n, i), 99 * n + i, f"fate {n}", f"modeling_something.py:{i}")
                for i in range(30)
            ],
        )
        for n in range(30)
    ]
    screen(columns, lines)
    shown = str(Report(graphs)).splitlines()
    assert len(shown) < lines
    assert max(map(len, shown)) <= columns
    assert shown[0].startswith("Saved for backward")
    assert any("[2900]" in line for line in shown)
    assert Report(graphs).format(full=True).count("float32") == 900


def test_names_cannot_drive_the_terminal():
    assert "\x1b" not in str(Report([GraphReport("\x1b[2J", saved_after=[tensor("\x1b[31m")])]))
