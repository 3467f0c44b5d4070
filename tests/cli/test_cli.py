import io
import json
import os
import subprocess
import sys
import zipfile

import pytest
import torch
from torch import nn

import fxpasses
from fxpasses.cli import main

from ..helpers import assert_same_step, aten, count, export, leaves, line_of


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return self.second(self.first(x).relu_())


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = export(Net(), (torch.randn(2, 32, 64),))
    torch.export.save(program, "model.pt2", extra_files={"notes": "kept"})
    return tmp_path / "model.pt2"


def failure(capfd, *argv):
    assert main(argv) == 1
    out, error = capfd.readouterr()
    assert not out
    (line,) = error.splitlines()
    return line


def test_explain_prints_and_saves(model, capsys):
    assert main(["explain", "model.pt2", "-o", "report.json"]) == 0
    out, error = capsys.readouterr()
    assert out.startswith("Saved for backward")
    assert not error
    (saved,) = fxpasses.Report.load("report.json").graphs[1].saved_after
    assert saved.source == line_of(Net, "self.first(x)")


def test_explain_without_example_inputs(model, capsys):
    program = torch.export.load(model)
    program.example_inputs = None
    torch.export.save(program, model)
    assert main(["explain", "model.pt2"]) == 0
    out, error = capsys.readouterr()
    assert "UnsafeView" in out
    assert "no example inputs" in error


@pytest.mark.parametrize("output", ["out.pt2", "model.pt2"])
def test_apply(model, output):
    original = torch.export.load(model)
    assert main(["apply", "model.pt2", "-o", output]) == 0
    extra = {"notes": ""}
    program = torch.export.load(output, extra_files=extra)
    assert count(program, aten._unsafe_view.default) == 2
    assert extra == {"notes": "kept"}
    assert_same_step(program.module(), original.module(), leaves((2, 32, 64)))


@pytest.mark.parametrize(
    ("names", "rewrites"),
    [(["PruneSavedInputs"], 0), (["PruneSavedInputs", "UnsafeView"], 2), (["UnsafeView,"], 2)],
)
def test_chosen_passes(model, names, rewrites):
    assert main(["apply", "model.pt2", "-o", "out.pt2", "--passes", *names]) == 0
    assert count(torch.export.load("out.pt2"), aten._unsafe_view.default) == rewrites


def test_passes_lists_them_all(capsys):
    assert main(["passes"]) == 0
    listed = capsys.readouterr().out
    assert all(type(item).__name__ in listed for item in fxpasses.default_passes())


def test_version_as_a_module():
    result = subprocess.run([sys.executable, "-m", "fxpasses", "--version"], capture_output=True)
    assert result.stdout.decode().startswith(f"fxpasses {fxpasses.__version__} (torch ")


def edited(path, suffix, edit):
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, edit(old.read(name)) if name.endswith(suffix) else old.read(name))


def with_header(path, **fields):
    edited(path, "models/model.json", lambda text: json.dumps(json.loads(text) | fields))


def with_unknown_operator(path):
    edited(path, "models/model.json", lambda text: text.replace(b"aten.linear", b"mine.linear"))


def save_torchscript(path):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch cannot write TorchScript")
    torch.jit.trace(Net(), torch.ones(64)).save(str(path))


BAD_FILES = {
    "cannot read: No such file": lambda path: path.unlink(),
    "cannot read: Is a directory": lambda path: (path.unlink(), path.mkdir()),
    "is empty": lambda path: path.write_bytes(b""),
    "cut off": lambda path: path.write_bytes(path.read_bytes()[:-300]),
    "cut off or damaged": lambda path: edited(path, "model.json", lambda text: text[:99]),
    "not a .pt2 archive": lambda path: path.write_text("<html>Not found</html>"),
    "state_dict or other": lambda path: torch.save(Net().state_dict(), path),
    "an old state_dict": lambda path: torch.save({}, path, _use_new_zipfile_serialization=False),
    "safetensors": lambda path: path.write_bytes(b'\x08\0\0\0\0\0\0\0{"a":{}}'),
    "TorchScript": save_torchscript,
    "newer torch, and": lambda path: edited(path, "archive_version", lambda _: "7"),
    "newer torch (9.1.0)": lambda path: with_header(
        path, torch_version="9.1.0", schema_version={"major": 99, "minor": 0}
    ),
    "mine.linear": with_unknown_operator,
}


@pytest.mark.parametrize("cause", BAD_FILES)
@pytest.mark.parametrize("command", [["explain", "-o", "old.html"], ["apply", "-o", "old.html"]])
def test_a_bad_file_gets_one_line(model, cause, command, capfd):
    BAD_FILES[cause](model)
    model.with_name("old.html").write_text("old")
    line = failure(capfd, *command, "model.pt2")
    assert line.startswith("fxpasses: model.pt2: ")
    assert cause in line
    assert model.with_name("old.html").read_text() == "old"


def test_a_newer_file_that_torch_can_read_is_read(model):
    with_header(model, torch_version="9.1.0")
    assert main(["apply", "model.pt2", "-o", "out.pt2"]) == 0


def test_apply_does_not_drop_a_second_program(model, capfd):
    with zipfile.ZipFile(model, "a") as archive:
        archive.writestr("model/models/other.json", "{}")
    assert "a copy would lose" in failure(capfd, "apply", "model.pt2", "-o", "out.pt2")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["explain", "-o", "r.pdf"], "r.pdf: a report's name ends in"),
        (["explain", "-o", "no/r.html"], "no/r.html: cannot write: there is no folder"),
        (["apply", "-o", "."], "it is a folder"),
        (["explain", "--passes", "Fast"], "unknown pass 'Fast'; the passes are UnsafeView"),
    ],
)
def test_bad_options_fail_before_the_file_is_read(argv, message, capfd):
    assert message in failure(capfd, argv[0], "missing.pt2", *argv[1:])


@pytest.mark.parametrize(
    ("fault", "status"), [(OSError(28, "No space"), 1), (KeyboardInterrupt, 130)]
)
def test_a_failed_write_leaves_the_old_file_whole(model, monkeypatch, fault, status):
    def fail(descriptor):
        raise fault

    before = model.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    assert main(["apply", "model.pt2", "-o", "model.pt2"]) == status
    assert model.read_bytes() == before
    assert list(model.parent.iterdir()) == [model]


def test_a_terminal_sees_progress(model, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    assert main(["apply", "model.pt2", "-o", "out.pt2"]) == 0
    assert "s] Loading model.pt2" in terminal.getvalue()
    assert terminal.getvalue().endswith(" \r")


def test_explain_within_a_budget(model, capfd):
    assert main(["explain", "model.pt2", "--memory-budget", "1 mb"]) == 0
    assert "Budget 976.6 KiB: fits" in capfd.readouterr().out
    assert '"7.5 GiB"' in failure(capfd, "explain", "missing.pt2", "--memory-budget", "lots")
