"""Running the stretches of a graph that have large tensors a tile at a time."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.fx import Graph, GraphModule, Node, map_arg

from ... import _torch, config
from ...graph.builder import UnknownLength
from ...graph.describe import operation_name, source_of
from ...graph.nodes import arguments, is_collective, is_mutable
from ...graph.values import bytes_of, elements_of, example_sizes, shape_of, value_of
from ...ops.registry import PRODUCTS, RANDOM, SCRATCH
from ...planning.budget import format_bytes
from ...planning.tiles.choice import best_choice
from ...planning.tiles.price import TileChoice
from ...planning.tiles.stretch import Stretch
from ...planning.tiles.survey import Survey, elements_in_tiles, large_around
from ...runtime.tiles import count_tiles
from ..tags import remove_waits
from .early import take_gradients_early
from .outline import outline
from .padding import remove_padding
from .pieces import join_pieces
from .restate import restate


class Outcome(NamedTuple):
    """What became of a large tensor."""

    seed: Node
    text: str
    cause: Node | None = None  # What keeps it whole.
    is_tiled: bool = False
    added_time: float = 0  # In bytes, as `TileChoice.price` counts it.
    held_early: int = 0  # The bytes of the gradients that forward takes.


@dataclass
class Tiler:
    """Tiles a copy of the graph, stretch by stretch."""

    graph_module: GraphModule
    is_compiled: bool
    # Why a choice is not worth making, if it is not.
    objection: Callable[[TileChoice], str | None] = lambda choice: None
    is_joint: bool = False
    is_early: bool = False  # Whether forward takes the gradients where it can.
    outcomes: list[Outcome] = field(default_factory=list)
    _largest_tile: int = 0  # In bytes. Sparing less than that lowers no peak.

    def run(self, seeds: Iterable[Node]) -> "Tiler":
        """Seeds go by their names. One that an earlier seed's stretch reaches is left out."""
        settled: set[str] = set()
        for seed in seeds:
            if seed.name in settled or not _named(self.graph_module.graph, seed.name):
                continue
            trial = _torch.graphs.copy_graph_module(self.graph_module)
            try:
                found = self._tile(trial.graph, seed, settled)
            except UnknownLength:
                found = [Outcome(seed, "the graph's inputs do not tell one of their sizes")]
            self.outcomes += found
            self.graph_module = trial if any(n.is_tiled for n in found) else self.graph_module
        return self

    def _tile(self, graph: Graph, original: Node, settled: set[str]) -> list[Outcome]:
        graph.eliminate_dead_code()
        remove_waits(graph)  # Each would split a loop in two.
        if (seed := _named(graph, original.name)) is None:
            return []
        order = _with_effects(graph)
        settled.update(node.name for node in _around(seed, config.EXTENTS[0]))
        seed = remove_padding(_around(seed, config.NARROWING)).get(seed, seed)
        seed = restate(_around(seed, config.EXTENTS[-1]), seed)
        seed = join_pieces(seed, _around(seed, config.NARROWING))
        survey = Survey(graph, is_joint=self.is_joint, fuses=self.is_compiled)
        choice = best_choice(survey, seed, is_early=self.is_early)
        if choice is None:
            return [Outcome(original, f"`{operation_name(seed)}` cannot make a part of them")]
        whole = [
            Outcome(node, f"`{operation_name(cause)}` needs them whole", cause)
            for node, cause in choice.stretch.obstacles.items()
            if elements_of(node) * config.NARROWING > elements_of(seed)
        ][:1]
        # With no obstacle and nothing to spare, Inductor stores none of them anyway.
        if not choice.spared or (objection := self.objection(choice)):
            return whole or ([Outcome(original, objection or "")] if choice.spared else [])
        if choice.spared < self._largest_tile:
            return [Outcome(original, "another stretch's tile takes more than they do")]
        pivot = choice.pivot
        stretch = take_gradients_early(pivot, choice.stretch) if pivot else choice.stretch
        if not (calls := outline(stretch)):
            return whole
        text, alive = _described(stretch, choice.spared, calls), set(graph.nodes)
        if _with_effects(graph) != [node for node in order if node in alive]:
            return [Outcome(original, "random numbers or collectives would change their order")]
        self._largest_tile = max(self._largest_tile, *map(SCRATCH, calls))
        held = sum(map(bytes_of, pivot.results)) if pivot else 0
        return [Outcome(original, text, None, True, choice.price - choice.nbytes, held), *whole]


def lacks_bulge(choice: TileChoice) -> str | None:
    is_worth_it = choice.spared >= config.LEAST_BULGE * choice.boundary
    return None if is_worth_it else "what enters and leaves their stretch is nearly as large"


def _named(graph: Graph, name: str) -> Node | None:
    return next((node for node in graph.nodes if node.name == name), None)


def _around(seed: Node, ratio: int) -> list[Node]:
    return large_around(seed, elements_of(seed) / ratio, elements_in_tiles)


def _described(stretch: Stretch, spared: int, calls: list[Node]) -> str:
    count = max(count_tiles(map_arg(arguments(call), value_of)) for call in calls)
    nodes = (node for node in stretch.survey.nodes if node in stretch.interior)
    lines = filter(None, dict.fromkeys(map(source_of, nodes)))
    products = [n for loop in stretch.loops for n, _ in loop.computed if n in PRODUCTS]
    again = (
        "a later loop computes them again"
        if len(products) > len({*products})
        else "no matmul runs twice"
    )
    shape = list(example_sizes(shape_of(stretch.seed)))
    return (
        f"are made in {count} tiles along dimension {stretch.axis.dim} of {shape}, which spares "
        f"{format_bytes(spared)} at {', '.join(lines)}" + f"; {again}" * stretch.survey.is_joint
    )


def _with_effects(graph: Graph) -> list[Node]:
    return [n for n in graph.nodes if n in RANDOM or is_collective(n) or is_mutable(n)]
