"""Folding a report's records into few rows, grouped by what happened to them."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from ..passes.infra import Remark
from .data import KEPT, GraphReport, SavedTensor

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)


class TensorRow(NamedTuple):
    nbytes: int
    tensors: int
    kind: str  # such as "float32[s0=8, 64]"
    module: str
    source: str
    needed_by: str
    graphs: str


class TensorGroup(NamedTuple):
    is_saved: bool
    fate: str
    rows: list[TensorRow]

    @property
    def nbytes(self) -> int:
        return sum(row.nbytes for row in self.rows)


class RemarkRow(NamedTuple):
    times: int
    pass_name: str
    applied: bool
    reason: str
    module: str
    source: str
    graphs: str


def layer_pattern(module: str) -> str:
    """`layers.3.mlp` as `layers.*.mlp`."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", module)


def tensor_groups(graphs: Sequence[GraphReport], *, across_shapes: bool) -> list[TensorGroup]:
    """What is saved, and then what no longer is, largest first.

    Layers that differ in their number alone share a row; with `across_shapes`, in sizes too.
    """
    entries: list[tuple[bool, int, SavedTensor]] = []
    for number, graph in enumerate(graphs, 1):
        entries += [(True, number, t) for t in graph.held_after]
        # Reports of `apply`, and some stored ones, have no fates.
        stays = {tensor.node for tensor in graph.saved_after}
        before = graph.held_before
        gone = (t for t in before if (t.fate != KEPT if t.fate else t.node not in stays))
        entries += [(False, number, tensor) for tensor in gone]

    def row_key(entry: tuple[bool, int, SavedTensor]) -> Hashable:
        t = entry[2]
        shape = len(t.example_shape) if across_shapes else (t.shape, t.example_shape)
        return layer_pattern(t.module), t.source, t.dtype, shape, across_shapes or t.needed_by

    groups = []
    for (is_saved, fate), members in _grouped(entries, lambda e: (e[0], e[2].fate)).items():
        rows = [_tensor_row(same) for same in _grouped(members, row_key).values()]
        groups.append(TensorGroup(is_saved, fate, sorted(rows, key=lambda row: -row.nbytes)))
    return sorted(groups, key=lambda group: (not group.is_saved, -group.nbytes))


def remark_rows(graphs: Sequence[GraphReport], *, across_places: bool) -> list[RemarkRow]:
    """One row for each reason and place; with `across_places`, for each reason."""

    def key(entry: tuple[int, Remark]) -> Hashable:
        r = entry[1]
        place = across_places or (r.source, layer_pattern(r.module))
        return r.pass_name, r.applied, r.reason, place

    entries = [(n, remark) for n, graph in enumerate(graphs, 1) for remark in graph.remarks]
    rows = []
    for same in _grouped(entries, key).values():
        first = same[0][1]
        module, source = _path([r.module for _, r in same]), _first([r.source for _, r in same])
        what = first.pass_name, first.applied, first.reason
        rows.append(RemarkRow(len(same), *what, module, source, numbers(n for n, _ in same)))
    return rows


def numbers(values: Iterable[int]) -> str:
    """Such as "1-3,7"."""
    present = set(values)
    starts = sorted(n for n in present if n - 1 not in present)
    ends = sorted(n for n in present if n + 1 not in present)
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))


def _grouped(items: Iterable[T], key: Callable[[T], Key]) -> dict[Key, list[T]]:
    groups: dict[Key, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _tensor_row(entries: list[tuple[bool, int, SavedTensor]]) -> TensorRow:
    tensors = [tensor for _, _, tensor in entries]
    lengths = ", ".join(_common([_lengths(tensor) for tensor in tensors]))
    return TensorRow(
        sum(tensor.nbytes for tensor in tensors),
        len(tensors),
        f"{tensors[0].dtype}[{lengths}]",
        _path([tensor.module for tensor in tensors]),
        tensors[0].source,
        _first([tensor.needed_by for tensor in tensors]),
        numbers(number for _, number, _ in entries),
    )


def _lengths(tensor: SavedTensor) -> list[str]:
    """Each symbolic length with its example value."""
    # An expression may have commas of its own, inside brackets.
    names, depth = [""], 0
    for character in tensor.shape[1:-1]:
        depth += (character == "(") - (character == ")")
        if character == "," and not depth:
            names.append("")
        else:
            names[-1] += character.strip()
    pairs = zip(names, tensor.example_shape, strict=False)
    return [name if name == str(value) else f"{name}={value}" for name, value in pairs]


def _common(rows: list[list[str]]) -> list[str]:
    return [cells[0] if len(set(cells)) == 1 else "*" for cells in zip(*rows, strict=False)]


def _path(paths: list[str]) -> str:
    """The paths' common form, with `*` for the numbers that differ."""
    by_pattern = list(_grouped(paths, layer_pattern).values())
    return _first([".".join(_common([path.split(".") for path in same])) for same in by_pattern])


def _first(values: list[str]) -> str:
    first, *others = dict.fromkeys(values)
    return f"{first} +{len(others)}".strip() if others else first
