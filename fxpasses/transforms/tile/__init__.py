"""Running the stretches of a graph that have large tensors a tile at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.fx import Graph, GraphModule, Node, map_arg

from ... import _torch, config
from ...graph.builder import UnknownLength
from ...graph.describe import operation_name, source_of
from ...graph.joint import is_tangent
from ...graph.nodes import (
    arguments,
    constants_of,
    data_operands,
    data_users,
    inputs_of,
    is_collective,
    is_mutable,
    maker_of,
    reachable,
)
from ...graph.storage import is_view, view_root
from ...graph.values import bytes_of, elements_of, example_sizes, shape_of, tensor_nodes, value_of
from ...liveness.segment_chain import Option
from ...ops.axes.rules import splits_of
from ...ops.registry import MULTIPLICATIONS, PRODUCTS, RANDOM
from ...plan import SegmentPlan
from ...planning.budget import format_bytes
from ...planning.split_graph import SplitGraph
from ...planning.strategies import Strategy
from ...planning.tiles.choice import TileChoice, best_choice
from ...planning.tiles.stretch import Stretch, Survey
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
    is_tiled: bool
    cause: Node | None = None  # What keeps it whole.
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

    def run(self, seeds: Iterable[Node]) -> "Tiler":
        """Seeds go by their names. One that an earlier seed's stretch reaches is left out."""
        settled: set[str] = set()
        for seed in seeds:
            if seed.name in settled or not _named(self.graph_module.graph, seed.name):
                continue
            trial = _torch.graphs.copy_graph_module(self.graph_module)
            try:
                outcome = self._tile(trial.graph, seed, settled)
            except UnknownLength:
                outcome = Outcome(seed, "the graph's inputs do not tell one of their sizes", False)
            self.outcomes += [outcome] if outcome else []
            self.graph_module = trial if outcome and outcome.is_tiled else self.graph_module
        return self

    def _tile(self, graph: Graph, original: Node, settled: set[str]) -> Outcome | None:
        graph.eliminate_dead_code()
        remove_waits(graph)  # Each would split a loop in two.
        order, (seed,) = _with_effects(graph), _named(graph, original.name) or [original]
        if seed is original:
            return None
        settled.update(node.name for node in _around(seed, 2))
        seed = remove_padding(_around(seed, config.NARROWING)).get(seed, seed)
        seed = restate(_around(seed, config.EXTENTS[-1]), seed)
        seed = join_pieces(seed, _around(seed, config.NARROWING))
        survey = Survey(graph, is_joint=self.is_joint, fuses=self.is_compiled)
        choice = best_choice(survey, seed, is_early=self.is_early)
        if choice is None:
            return Outcome(original, f"`{operation_name(seed)}` cannot make a part of them", False)
        if not choice.spared:
            cause = next(iter(choice.stretch.obstacles.values()), None)
            if cause is None:
                return None  # Inductor stores none of them anyway.
            return Outcome(original, f"`{operation_name(cause)}` needs them whole", False, cause)
        if objection := self.objection(choice):
            return Outcome(original, objection, False)
        pivot = choice.pivot
        stretch = take_gradients_early(pivot, choice.stretch) if pivot else choice.stretch
        text = _described(stretch, choice.spared, outline(stretch))
        alive = set(graph.nodes)
        if _with_effects(graph) != [node for node in order if node in alive]:
            return Outcome(
                original, "random numbers or collectives would change their order", False
            )
        held = sum(map(bytes_of, pivot.results)) if pivot else 0
        return Outcome(original, text, True, None, choice.price - choice.nbytes, held)


def large_tensors(graph: Graph) -> list[Node]:
    """Those worth starting a stretch from, largest first."""
    made = (n for n in tensor_nodes(graph.nodes) if n.op == "call_function" and not is_view(n))
    smallest = constants_of(graph).smallest_tiled_bytes
    large = [
        n for n in made if bytes_of(n) > smallest or any(map(_torch.sizes.may_grow, shape_of(n)))
    ]
    # A weight's cast, or its gradient, is no part of a bulge.
    weights = {elements_of(n) for n in inputs_of(graph)}
    large = [
        node for node in large if elements_of(node) not in weights and splits_of(maker_of(node))
    ]
    least = max(map(elements_of, large), default=0) / config.NARROWING
    return sorted((n for n in large if elements_of(n) >= least), key=lambda n: -elements_of(n))


def lacks_bulge(choice: TileChoice) -> str | None:
    if choice.spared >= config.LEAST_BULGE * choice.boundary:
        return None
    cause = next(iter(choice.stretch.obstacles.values()), None)
    if cause is None:
        return "what goes into their stretch and comes out of it is nearly as large"
    return f"`{operation_name(cause)}` at {source_of(cause)} needs them whole"


class Tiling(Strategy):
    """For the stretches that have to be recomputed to run in tiles, such as a segment's MLP."""

    def offers(self, graph: SplitGraph, last: SegmentPlan) -> Iterator[tuple[str, SegmentPlan]]:
        yield "tiled", last

    def forward(self, half: GraphModule, graph: SplitGraph, plan: SegmentPlan) -> GraphModule:
        tiler = Tiler(half, graph.is_compiled, lacks_bulge).run(large_tensors(half.graph))
        where = "backward" if any(map(is_tangent, inputs_of(half.graph))) else "forward"
        for outcome in (each for each in tiler.outcomes if each.is_tiled):
            text = f"tensors of shape {list(example_sizes(shape_of(outcome.seed)))} {outcome.text}"
            graph.remarks.append((outcome.seed, f"in {where}, if the budget demands it, {text}"))
        tiler.graph_module.recompile()
        return tiler.graph_module

    backward = forward

    def time(self, so_far: int, before: GraphModule, after: GraphModule) -> int:
        """A loop hides the bytes that its body passes over, but not the matmuls that it adds."""
        plain, looped = (sum(map(MULTIPLICATIONS, half.graph.nodes)) for half in (before, after))
        return int((so_far + max(0, looped - plain)) * (1 + config.PRICE_OF_TILES))

    def pays(self, option: Option, last: Option) -> bool:
        return option.backward.peak() < (1 - config.LEAST_GAIN_OF_A_VARIANT) * last.backward.peak()


def _named(graph: Graph, name: str) -> list[Node]:
    return [node for node in graph.nodes if node.name == name]


def _around(seed: Node, ratio: int) -> list[Node]:
    least = elements_of(seed) / ratio

    def neighbours(node: Node) -> Iterator[Node]:
        near = (*data_operands(node), *data_users(node))
        return (n for n in near if view_root(n).op == "call_function" and elements_of(n) > least)

    return reachable([seed], neighbours)


def _described(stretch: Stretch, spared: int, calls: list[Node]) -> str:
    count = max(count_tiles(map_arg(arguments(call), value_of)) for call in calls)
    nodes = (node for node in stretch.survey.nodes if node in stretch.interior)
    lines = filter(None, dict.fromkeys(map(source_of, nodes)))
    products = [n for loop in stretch.loops for n, _ in loop.computed if n in PRODUCTS]
    is_repeated = len(products) > len(set(products))
    shape = list(example_sizes(shape_of(stretch.seed)))
    return (
        f"are made in {count} tiles along dimension {stretch.axis.dim} of {shape}, which spares "
        f"{format_bytes(spared)} at {', '.join(lines)}; "
        + ("a later loop computes them again" if is_repeated else "no matmul runs twice")
    )


def _with_effects(graph: Graph) -> list[Node]:
    return [n for n in graph.nodes if n in RANDOM or is_collective(n) or is_mutable(n)]
