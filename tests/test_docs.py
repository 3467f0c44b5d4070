"""The code in the README and the docs runs, and the graphs that they show are real."""

import inspect
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxpasses
import fxpasses.opacus

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n```diff\n(.*?)```)?", re.DOTALL)
EXAMPLES = [
    pytest.param(*match.groups(), id=f"{page.stem}-{number}")
    for page in PAGES
    for number, match in enumerate(EXAMPLE.finditer(page.read_text("utf-8")))
    if "simulated_cuda" not in match[1]  # It needs the simulation's own environment.
]


def readers_own():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    x, y = torch.randn(4, 4), torch.randint(2, (4,))
    return {
        "torch": torch,
        "fxpasses": fxpasses,
        "model": model,
        "loss_fn": nn.functional.cross_entropy,
        "x": x,
        "y": y,
        "optimizer": torch.optim.SGD(model.parameters(), 0.1),
        "trainer": nn.Linear(4, 2),  # `prepare` takes it too, and it has a `train`.
        "loader": DataLoader(TensorDataset(x, y), 2),
    }


@pytest.mark.inductor
@pytest.mark.parametrize(("code", "diff"), EXAMPLES)
def test_an_example_runs(code, diff, device, tmp_path, monkeypatch):
    if device != "cpu":
        pytest.skip("the examples make their tensors on the CPU")
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "example.py").write_text(code)
    names = readers_own() | {"__name__": __name__}
    exec(compile(code, path, "exec"), names)
    if diff is not None:
        snapshot = names["report"].graphs[0].snapshots[0]
        for line in diff.splitlines():
            shown = line[1:].removesuffix("...")
            assert (shown in snapshot.before) == (line[0] != "+"), line
            assert (shown in snapshot.after) == (line[0] != "-"), line


def test_the_reference_has_every_public_name_with_its_arguments():
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    public = {name: getattr(fxpasses, name) for name in fxpasses.__all__}
    for name, value in (public | {"private_backward": fxpasses.opacus.private_backward}).items():
        entry = re.search(rf"^\| `(?:opacus\.)?{name}(?:\((.*?)\))?` \|", reference, re.MULTILINE)
        assert entry, name
        if entry[1] is not None:
            listed = re.findall(r"(?:^|, )\**(\w+)", entry[1])
            assert listed == list(inspect.signature(value).parameters), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = (
            re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else []
        )
        slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        assert not anchor or anchor in slugs, anchor
