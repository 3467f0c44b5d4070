"""The large tensors around a seed that one axis runs through, and the loops that compute them."""

import functools
import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.fx import Node

from ... import _torch, config
from ...graph.nodes import maker_of, reachable, reads_only_metadata
from ...graph.storage import is_view, readers_of, view_root
from ...graph.values import example_sizes, shape_of, tensors_in, value_of
from ...liveness.inductor.traits import Kind, traits_of
from ...ops import registry
from ...ops.axes import Axis, AxisMap, Slice, map_from, map_to
from ...ops.axes.rules import Combine
from ...ops.registry import op_name
from ...ops.rounding import is_reproducible, is_sensitive
from .online import OnlineSum, online_sum
from .survey import Survey

# Loops run in the order of their stages. Between two stages some value has to exist whole.
BACKWARD = 1000


class Tile(NamedTuple):
    """A value as a loop has it. With no axis it is whole, or the result of one tile alone."""

    node: Node
    axis: Axis | None


@dataclass
class Loop:
    stage: int
    results: list[Node] = field(default_factory=list)
    computed: dict[Tile, None] = field(default_factory=dict)
    inputs: dict[Tile, None] = field(default_factory=dict)


class Stretch:
    """A tensor with more than `least` elements is large, and is to exist only as tiles.

    A loop's results are what reads such tensors and is small or needed whole. Each loop computes
    anew the large tensors that it needs, but for those that are `kept` whole.
    """

    def __init__(
        self, survey: Survey, seed: Node, axis: Axis, least: float, kept: Collection[Node] = ()
    ) -> None:
        self.survey, self.seed, self.axis, self.least, self.kept = survey, seed, axis, least, kept
        self.length = shape_of(seed)[axis.dim]
        self.maps: dict[Node, AxisMap] = {}
        self.obstacles: dict[Node, Node] = {}  # From a large tensor to what needs it whole.
        self._spread()
        whole = {maker_of(view_root(node)) for node in (*self.obstacles, *kept)}
        # Forward's results are the caller's to change, so backward computes them again.
        whole |= {maker_of(n) for n in survey.returned if not survey.is_joint or n in survey.late}
        large = (
            node
            for node, found in self.maps.items()
            if found.result and self._is_large(node, found.result)
        )
        self.interior = {node for node in large if maker_of(view_root(node)) not in whole}
        self.online: dict[Node, OnlineSum] = {}
        self._ready: dict[Node, int] = {}
        self._stages: dict[Tile, int] = {}
        self._fusible: set[Node] = set()
        self._results: set[Node] = set()
        self._outside: set[Node] = set()  # The results that are left to the graph after all.
        for node in survey.nodes:
            self._place(node)
        # If so, all its loops take the same tiles, in which the matmuls give the same bits.
        self.is_pinned = False
        self.loops = self._loops(survey.statistics)
        if idle := [loop for loop in self.loops if self._spares_nothing(loop)]:
            self._outside = {node for loop in idle for node in loop.results}
            self.loops = self._loops(survey.statistics)
        if self._mixes_roundings():
            self.is_pinned, self.loops = True, self._loops(survey.thresholds)
        if inexact := next(self._inexact_choices(), None):
            self.obstacles, self.loops = {seed: inexact}, []

    def map_of(self, tile: Tile) -> AxisMap | None:
        """None if no loop can compute it."""
        found, maker = self.maps.get(tile.node), maker_of(tile.node)
        if maker is not tile.node and not self.map_of(Tile(maker, tile.axis)):
            return None
        if found and found.result == tile.axis:
            return found
        return map_to(tile.node, tile.axis) if tile.axis and tile.node in self.interior else None

    def needs(self, tile: Tile) -> list[Tile]:
        found = self.map_of(tile)
        assert found is not None
        if (online := self.online.get(tile.node)) is not None:
            return [Tile(online.maximum, None), *(Tile(n, None) for n in online.factors)]
        is_cut = found.cuts and tile.node in registry.SELECTING_PARTS
        operands = found.operands if is_cut else self.survey.operands[tile.node]
        return [Tile(node, found.operands.get(node)) for node in operands]

    def stage_for(self, tile: Tile) -> int:
        """The first at which a loop can have it."""
        if tile not in self._stages:
            is_inside = tile.axis is not None and self.map_of(tile)
            self._stages[tile] = self._stage(tile) if is_inside else self._ready[tile.node]
        return self._stages[tile]

    def is_stored(self, node: Node) -> bool:
        """Whether it would take memory with no loop: a guess, as `liveness` is too slow here."""
        if is_view(node) or node.target is operator.getitem:
            return False
        kinds = [traits_of(reader).kind for reader in readers_of(node)]
        is_slow = node in registry.TRANSCENDENTAL or Kind.REDUCTION in kinds
        is_shared = is_slow and len(kinds) > 1 and node not in self._fusible
        is_inlined = self.survey.fuses and traits_of(node).kind is Kind.POINTWISE
        return is_shared or Kind.CALL in kinds or not is_inlined

    def padding(self, axis: Axis | None) -> float:
        """How many times larger a tensor is with the places that have been cut from this axis."""
        like, share = tensors_in([self.seed])[0], 1.0
        for cut in (cut for cut in axis.cuts if isinstance(cut, Slice)) if axis else ():
            whole, length = example_sizes(
                [_torch.sizes.size_from(n, like) for n in (cut.whole, cut.length)]
            )
            share *= whole / max(1, length)
        return share

    def _is_large(self, node: Node, axis: Axis | None) -> bool:
        return self.survey.elements[node] * self.padding(axis) > self.least

    def _spread(self) -> None:
        """From the seed through large tensors, to those that they come from and to their users."""

        def admit(node: Node, found: AxisMap | None) -> None:
            if found is not None:
                self.maps[node] = found
                pending.append(node)

        pending: list[Node] = []
        admit(self.seed, map_to(self.seed, self.axis))
        for node in pending:
            found = self.maps[node]
            for operand, axis in found.operands.items():
                if self._is_large(operand, axis) and operand not in self.maps:
                    admit(operand, map_to(operand, axis))
            if found.result is None or not self._is_large(node, found.result):
                continue
            for user in self.survey.users[node]:
                if user not in self.maps and self.survey.elements[user]:
                    admit(user, map_from(user, node, found.result))
                is_read = user in self.maps and node in self.maps[user].operands
                if not is_read and user.op != "output":
                    self.obstacles.setdefault(node, user)

    def _place(self, node: Node) -> None:
        """Work out when it can be had. A small value joins if it goes along the axis too."""
        operands, maps = self.survey.operands[node], self.maps
        if reads_only_metadata(node) and _torch.sizes.depends_on_data(value_of(node)):
            operands = node.all_input_nodes
        starts = BACKWARD if node in self.survey.late else 0
        self._ready[node] = max([starts, *map(self._ready.__getitem__, operands)])
        if node not in maps and self.survey.elements[node] and not self._is_large(node, None):
            axes = ((n, maps[n].result) for n in operands if n in maps)
            ways = (map_from(node, operand, axis) for operand, axis in axes if axis)
            if found := next((each for each in ways if each and each.result), None):
                maps[node] = found
        if node not in maps:
            return
        inside = [operand for operand in operands if operand in self.interior]
        is_light = self.survey.fuses and self._fusible.issuperset(inside)
        if is_light and node in self.interior and _is_inlined(node):
            self._fusible.add(node)
        # Inductor sums such tensors without storing them, as it does the one-hot rows of a loss.
        is_fused = is_light and op_name(node) in ("sum", "mean") and maps[node].result is None
        is_returned = view_root(node) in self.survey.returned
        is_view_of_all = is_view(node) and (node in self.interior or is_returned)
        is_left = is_fused or is_view_of_all or node.target is operator.getitem
        if (inside or node in self.interior) and not is_left and node not in self._fusible:
            self._results.add(node)
        self._join_maximum(node)
        tile = Tile(node, maps[node].result)
        stage = self.stage_for(tile) if tile.axis else self._stage(tile)
        if node in self._results:
            self._ready[node] = stage + 1

    def _stage(self, tile: Tile) -> int:
        if (online := self.online.get(tile.node)) is not None:
            return self._ready[online.maximum] - 1
        return max(map(self.stage_for, self.needs(tile)), default=0)

    def _join_maximum(self, node: Node) -> None:
        """A softmax's sum goes in the sweep that finds its maximum."""
        online = online_sum(node) if self.maps[node].combine is Combine.SUM else None
        if online and {node, online.maximum} <= self._results and self.maps[online.maximum].combine:
            ready = self._ready[online.maximum]
            if all(self._ready[factor] < ready for factor in online.factors):
                self.online[node] = online

    def _loops(self, anew: Collection[Node]) -> list[Loop]:
        """`anew` are small values that a loop computes itself, though an earlier one has."""
        loops: dict[int, Loop] = {}
        needed = set(self.survey.effects)
        for node in reversed(self.survey.nodes):
            if node not in needed:
                continue
            tile = Tile(node, self.maps[node].result if node in self.maps else None)
            stage = self._ready[node] - 1 if node in self._results else self._stages.get(tile, -1)
            # A loop also returns a matmul that it has to run anyway.
            is_run = node in registry.PRODUCTS and stage in loops and tile in loops[stage].computed
            if (node in self._results or is_run) and node not in self._outside:
                loop = loops.setdefault(stage, Loop(stage))
                needed.update(self._add(loop, tile, anew))
            else:
                needed.update(self.survey.operands[node])
        return [loops[stage] for stage in sorted(loops)]

    def _add(self, loop: Loop, result: Tile, anew: Collection[Node]) -> list[Node]:
        """Returns what the loop now needs whole."""
        loop.results.insert(0, result.node)
        pending, whole = [result], []
        while pending:
            if (tile := pending.pop()) in loop.computed:
                continue
            loop.computed[tile] = None
            for each in self.needs(tile):
                node, is_late = each.node, self._ready[each.node] > loop.stage
                is_own = node in self.interior or is_late or node in anew
                if is_own and self.map_of(each) and (each.axis or is_late):
                    pending.append(each)
                    whole += [] if each.axis else [node]
                else:
                    loop.inputs[each] = None
                    whole.append(node)
        return whole

    def _spares_nothing(self, loop: Loop) -> bool:
        computed, elements = {node for node, _ in loop.computed}, self.survey.elements
        if any(node in self.survey.statistics or node in registry.PRODUCTS for node in computed):
            return False
        inside = computed - {*loop.results}
        is_small = all(elements[n] * config.NARROWING < elements[self.seed] for n in inside)
        return is_small and not any(map(self.is_stored, inside & self.interior))

    def _inexact_choices(self) -> Iterator[Node]:
        """Those that meet another loop's threshold with scores that may be rounded otherwise."""
        for loop in self.loops:
            inside = loop.computed
            for choice in (tile for tile in inside if is_sensitive(tile.node)):
                read = reachable([choice], functools.partial(self._needs_in, loop))
                given = (n.node for n in read if n not in inside and self._is_from_loop(n.node))
                is_exact = all(is_reproducible(tile.node) for tile in read if tile in inside)
                if not (is_exact or self.survey.thresholds.isdisjoint(given)):
                    yield choice.node

    def _needs_in(self, loop: Loop, tile: Tile) -> list[Tile]:
        return self.needs(tile) if tile in loop.computed else []

    def _is_from_loop(self, node: Node) -> bool:
        return self._ready[node] % BACKWARD > 0

    def _mixes_roundings(self) -> bool:
        """Whether a loop meets another's maximum, or repeats its choice."""
        given = (tile.node for loop in self.loops for tile in loop.inputs)
        if any(n in self.survey.statistics and self._is_from_loop(n) for n in given):
            return True
        choices = [n for loop in self.loops for n, _ in loop.computed if is_sensitive(n)]
        return len(choices) > len(set(choices))


def _is_inlined(node: Node) -> bool:
    is_cheap = node in registry.POINTWISE and node not in registry.TRANSCENDENTAL
    return is_cheap or is_view(node) or op_name(node) == "full"
