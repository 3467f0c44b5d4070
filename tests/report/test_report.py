import json
from dataclasses import replace
from pathlib import Path

import pytest

from fxpasses import FxPassesError, Report
from fxpasses.passes.infra.context import Remark
from fxpasses.report.data import GraphReport, SavedTensor, Snapshot, Timeline
from fxpasses.report.summary import totals

STORED = Path(__file__).with_name("version_1.json")

RELU = SavedTensor("relu", "[s0, 512]", (2, 512), "float32", 4096, "mm", "net.py:7", "layers.0")
BITS = SavedTensor("sum", "[2, 16]", (2, 16), "int32", 128, "where", "net.py:7", "layers.0")
REMARK = Remark("PackSavedTensors", True, "packed", "net.py:7", "layers.0", "le")
SNAPSHOT = Snapshot("PackSavedTensors", "split", "return (le,)", "return (sum,)")
REPORT = Report([GraphReport("forward in net.py", [REMARK], [RELU], [BITS], [SNAPSHOT])])
FULL = Report(
    [
        replace(
            REPORT.graphs[0],
            saved_before=[replace(RELU, fate="rebuilt")],
            saved_after=[replace(BITS, fate="packed")],
            copies_before=[replace(RELU, nbytes=1024, fate="saved as it came")],
            live_before=Timeline((4096, 5120), (9000, 64)),
            live_after=Timeline((4096, 128), (5000, 64)),
        )
    ]
)


def test_a_version_1_file_opens_whole():
    assert Report.load(STORED) == REPORT


def test_a_version_1_file_with_every_optional_field_opens_whole():
    assert Report.load(STORED.with_name("version_1_full.json")) == FULL


def test_json_round_trip(tmp_path):
    FULL.save(tmp_path / "r.JSON")
    assert Report.load(tmp_path / "r.JSON") == FULL


def test_text(tmp_path):
    REPORT.save(str(tmp_path / "r.txt"))
    assert (tmp_path / "r.txt").read_text().startswith("Saved for backward: 4.0 KiB -> 128 B (3%).")


def test_graphs_add_up_to_one_step():
    report = Report(FULL.graphs * 2)
    assert (report.held_bytes_before, report.held_bytes_after) == (2 * 5120, 2 * 128)
    # The second graph's backward runs on top of what the first one holds.
    assert totals(report.graphs).peak == (5120 + 9000, 128 + 5000)


def test_a_failed_save_leaves_nothing_behind(tmp_path):
    (tmp_path / "r.json").mkdir()
    with pytest.raises(FxPassesError, match=r"r\.json: cannot write"):
        REPORT.save(tmp_path / "r.json")
    with pytest.raises(FxPassesError, match=r"ends in \.txt, \.json"):
        REPORT.save(tmp_path / "r.pdf")
    assert [path.name for path in tmp_path.iterdir()] == ["r.json"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        ("", "not JSON"),
        ("[]", "no format_version"),
        (json.dumps({"format_version": 2}), "reads version 1"),
        (json.dumps({"format_version": 1, "graphs": [{"label": 3}]}), r"graphs\[0\].label should"),
    ],
)
def test_bad_files(content, message, tmp_path):
    if content is not None:
        (tmp_path / "r.json").write_text(content)
    with pytest.raises(FxPassesError, match=rf"r\.json: .*{message}"):
        Report.load(tmp_path / "r.json")
