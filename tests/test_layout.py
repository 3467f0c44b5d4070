"""The rules that keep the source easy to find one's way in."""

from collections import Counter
from pathlib import Path

import pytest

import fxpasses

PACKAGE = Path(fxpasses.__file__).parent


def test_imports_point_down_the_layers():
    linter = pytest.importorskip("importlinter.cli")
    contracts = Path(__file__).parents[1] / "pyproject.toml"
    assert linter.lint_imports(str(contracts), no_cache=True) == 0


def test_no_package_has_more_than_twelve_modules():
    modules = (path for path in PACKAGE.rglob("*.py") if not path.name.startswith("__"))
    counts = Counter(path.parent.relative_to(PACKAGE) for path in modules)
    assert {folder: count for folder, count in counts.items() if count > 12} == {}
