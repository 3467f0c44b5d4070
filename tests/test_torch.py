import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import fxpasses
from fxpasses import _torch


def run(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def test_every_private_symbol_exists():
    assert all(getattr(_torch, name) is not None for name in _torch.SYMBOLS)


def test_a_missing_symbol_is_named(monkeypatch):
    monkeypatch.setitem(_torch.SYMBOLS, "gone", "torch._inductor:gone")
    with pytest.raises(fxpasses.FxPassesError, match=r"needs torch\._inductor:gone"):
        _ = _torch.gone


def test_only_one_module_imports_private_torch():
    private = re.compile(r"^\s*(from|import) torch[\w.]*(\._| import _)", re.MULTILINE)
    sources = Path(fxpasses.__file__).parent.rglob("*.py")
    assert [
        p.name for p in sources if p.parent.name != "_torch" and private.search(p.read_text())
    ] == []


def test_importing_loads_no_compiler_and_registers_nothing():
    result = run("""
import sys, torch
def state():
    return torch.get_rng_state().tolist(), torch._C._dispatch_get_all_op_names(), torch.manual_seed
before = state()
import fxpasses
assert state() == before
assert "torch._dynamo" not in sys.modules and "torch._inductor" not in sys.modules
""")
    assert result.returncode == 0, result.stderr


def test_an_old_torch_is_refused():
    result = run("import torch; torch.__version__ = '2.9.1+cpu'; import fxpasses")
    assert "FxPassesError: fxpasses needs torch 2.11 or newer, and found 2.9.1" in result.stderr


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"constants": {}}, "source_code"),
        ({"source_code": "call = print"}, "constants"),
        ({"source_code": "run = print", "constants": {}}, "call"),
        (
            {
                "source_code": "from torch._C._dynamo.guards import _empty_strided_cpu as allocate",
                "constants": {},
            },
            "allocate",
        ),
    ],
)
def test_generated_code_that_has_changed_its_names_is_refused_by_name(fields, name):
    with pytest.raises(fxpasses.FxPassesError, match=f"needs .*`{name}`"):
        _torch.wrapper.without_kernels(SimpleNamespace(**fields), None)
