import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def output_of(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


@pytest.mark.inductor
def test_train(capsys):
    stock, ours = (
        [float(cell) for cell in line.split()[1:]]
        for line in output_of("train.py", capsys).splitlines()[-2:]
    )
    assert ours[0] < stock[0]
    assert ours[1:] == pytest.approx(stock[1:], abs=1e-4)
    assert ours[2] < ours[1]


def test_exported(capsys):
    output = output_of("exported.py", capsys)
    assert "Rewrites: 2 made" in output
    assert "trains on a transposed input" in output


def test_inspect_model(capsys):
    output = output_of("inspect_model.py", capsys)
    assert "Saved for backward: 6.0 MiB -> 192.0 KiB" in output
    assert "inspect_model.py:" in output
