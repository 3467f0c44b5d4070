"""Give a segment levels that hold less and repeat more, for a budget to choose among."""

import dataclasses
from collections.abc import Collection, Sequence

import torch
from torch.fx import GraphModule, Node

from ... import _torch
from ...graph.builder import Builder
from ...graph.halves import inputs_at, outputs_at
from ...graph.meta import ANCHOR, KEEP_STRIDES, WHY_SAVED
from ...graph.nodes import input_index, nbytes, outputs, tensor_of, value_of
from ...graph.rounding import Ties
from ...graph.segments import Boundary
from ...graph.storage import view_root
from ...memory.costs import multiplications, work
from ...memory.levels import Level, Menu, Profile, Remaking
from ...memory.live_bytes import Estimate, estimate
from ...memory.step import Step, inference_step, split_step
from ...memory.tags import PRIVATE_COPY
from ...pipeline import SplitContext, SplitPass
from .chunked import chunked
from .ladder import Anchors, droppable, rungs
from .rejoined import Rejoined, forward_without, is_symbolic
from .repeatable import note_random_states

aten = torch.ops.aten

# Another form of a half costs a compile, so it has to take this share off the half's peak.
LEAST_GAIN = 0.1
# Making the outputs again may keep this share of their bytes more, as for a last bias.
MOST_KEPT_FOR_OUTPUTS = 1 / 8
# A loop over chunks is slower than its operators are whole, by this share of the segment's time.
PRICE_OF_CHUNKS = 0.03


class RepeatWithinBudget(SplitPass):
    """Work out what backward could repeat, if the budget should demand it.

    1. Forward also saves anchors: the fewest bytes from which all the rest can be made again.
    2. Each level drops more of the rest, cheapest first. The last keeps the anchors alone.
    3. One more level runs the wide rows of the last in chunks, if its peak falls by that.
    4. A repeated dropout gets the mask or the generator's state that it had. So every choice is
       forward's, and scores are repeated only together with their maxima and log-sum-exps.
    5. A repeated operator reads a private copy of an input that backward does not read anyway.

    Writes, collectives and custom operators are never repeated, and what the user's checkpoint
    policy saves is never dropped.
    """

    def applies(self, graph_module: GraphModule, context: SplitContext) -> bool:
        return graph_module is context.root

    def run(self, graph_module: GraphModule, context: SplitContext) -> bool:
        if context.backward is None:
            live = _estimate(inference_step(graph_module.graph), context)
            level = Level(frozenset(), False, Profile(()), Profile(()), _time(graph_module))
            context.menu = Menu(Profile(live.forward_lives), [level])
            return False
        ties = _rejoined(graph_module, context).ties()
        note_random_states(graph_module.graph)
        pair, anchors, remade = _with_anchors(graph_module, ties, context)
        context.menu = menu = _menu(pair, ties, anchors, remade, context)
        if len(menu.levels) == 1:
            self.remark(None, "backward can repeat nothing more here", applied=False)
        return True


def _rejoined(forward: GraphModule, context: SplitContext) -> Rejoined:
    assert context.backward is not None and context.num_forward_outputs is not None
    num_saved = len(outputs(forward.graph)) - context.num_forward_outputs
    return Rejoined(forward, context.backward, num_saved)


def _with_anchors(
    forward: GraphModule, ties: Ties, context: SplitContext
) -> tuple[Rejoined, list[Node], list[Node]]:
    """Returns the halves, their anchors, and the outputs that can be made again from those."""
    pair, boundary, graph = _rejoined(forward, context), context.boundary, forward.graph
    own = inputs_at(graph, [*boundary.own_inputs, boundary.seeds])
    choice = Anchors(pair, ties, own, inputs_at(graph, [*boundary.shared_inputs, boundary.seeds]))
    anchors = choice.choose(pair.needed()) if droppable(pair) else []
    anchors = list(droppable(pair).values()) if anchors is None else anchors
    saved = set(map(view_root, pair.saved))
    remade = [n for n in outputs_at(graph, context.remade_outputs) if view_root(n) not in saved]
    more = choice.choose(remade, anchors) if remade else None
    added = [n for n in more or () if n not in anchors and n not in choice.always_held]
    if more is None or _bytes(added) > MOST_KEPT_FOR_OUTPUTS * _bytes(remade):
        more, remade = [], []
    anchors = list(dict.fromkeys([*anchors, *more]))
    inputs = graph.find_nodes(op="placeholder")
    # The symbols tell the sizes of whatever is repeated.
    symbols = [node for node in inputs if isinstance(value_of(node), torch.SymInt)]
    new = [n for n in dict.fromkeys([*symbols, *anchors]) if n not in pair.offered]
    build = Builder(inputs[-1].next, origin=next(n for n in inputs if tensor_of(n) is not None))
    ticket = build.call(aten.empty.memory_format, [0], device=value_of(build.origin).device)
    new = [ticket, *(_private_copy(n, build) if choice.needs_copy(n) else n for n in new)]
    _save_too(pair, new)
    for node in (*own, *(node for node in new if node.op == "placeholder")):
        node.meta[KEEP_STRIDES] = True  # Or Inductor might save a copy in another layout.
    return _rejoined(forward, context), anchors, remade


def _private_copy(node: Node, build: Builder) -> Node:
    copy = Builder(build.before, origin=next(iter(node.users))).call(aten.clone.default, node)
    copy.meta[WHY_SAVED] = PRIVATE_COPY
    return copy


def _save_too(pair: Rejoined, nodes: Sequence[Node]) -> None:
    """Each goes ahead of those of its kind, since the halves order the kinds differently."""
    graph = pair.backward.graph
    sizes, tensors = ([n for n in nodes if is_symbolic(n) is flag] for flag in (True, False))
    count = sum(map(is_symbolic, pair.saved))
    others = pair.saved[: len(pair.saved) - count]
    saved = (*tensors, *others, *sizes, *pair.saved[len(others) :])
    pair.forward.graph.output_node().args = ((*pair.results, *saved),)
    existing = list(graph.nodes)
    for before, group in ((existing[0], sizes), (existing[count], tensors)):
        for node in group:
            with graph.inserting_before(before):
                received = graph.placeholder(f"{node.name}_anchor")
            received.meta = node.meta | {ANCHOR: True}
            if node.op != "placeholder":
                node.meta.setdefault(WHY_SAVED, "backward may repeat operators from it")
    pair.backward.recompile()


def _menu(
    pair: Rejoined,
    ties: Ties,
    anchors: Collection[Node],
    remade: Sequence[Node],
    context: SplitContext,
) -> Menu:
    first = _live(pair, pair.forward, pair.backward, context)
    menu = Menu(Profile(first.forward_lives), [], [view_root(node).name for node in pair.saved])
    for dropped in rungs(pair, ties, anchors):
        menu.levels.append(_level(pair, dropped, False, first, context))
    last = menu.levels[-1]
    in_chunks = _level(pair, last.dropped, True, first, context)
    if in_chunks.backward.peak() < (1 - LEAST_GAIN) * last.backward.peak():
        menu.levels.append(in_chunks)
    for place, node in enumerate(pair.saved):
        root = view_root(node)
        if root.op == "placeholder" and (index := input_index(root)) is not None:
            may_be_remade = node is root and root not in ties and place not in pair.as_in_forward
            menu.saved_inputs.setdefault(index, []).append(place if may_be_remade else -1)
    indices = _torch.tracing.user_output_indices(pair.forward.graph)
    results = [(i, n) for i, n in zip(indices, pair.results, strict=False) if i is not None]
    roots = set(map(view_root, pair.saved))
    menu.saved_outputs = frozenset(i for i, n in results if n is not None and view_root(n) in roots)
    if remade:
        made = {index: node for index, node in results if node in remade}
        again, places = pair.remaking(list(made.values()), last.dropped)
        profile = Profile(_estimate(inference_step(again.graph), context).forward_lives)
        menu.remaking = Remaking(again, places, list(made), profile, _time(again))
    return menu


def forward_of(
    forward: GraphModule, num_saved: int, level: Level, *, is_compiled: bool
) -> GraphModule:
    half = forward_without(forward, num_saved, level.dropped)
    return (chunked(half, is_compiled=is_compiled) if level.is_chunked else None) or half


def backward_of(pair: Rejoined, level: Level, *, is_compiled: bool) -> GraphModule:
    half = pair.backward_without(level.dropped)
    return (chunked(half, is_compiled=is_compiled) if level.is_chunked else None) or half


def _level(
    pair: Rejoined, dropped: frozenset[int], in_chunks: bool, first: Estimate, context: SplitContext
) -> Level:
    level = Level(dropped, in_chunks, Profile(()), Profile(()), 0)
    is_compiled = context.compiler == "inductor"
    forward = forward_of(pair.forward, len(pair.saved), level, is_compiled=is_compiled)
    backward = backward_of(pair, level, is_compiled=is_compiled)
    live = _live(pair, forward, backward, context)
    time = _time(pair.forward) + _time(backward)
    if in_chunks:
        # A loop hides the bytes that its body passes over, but not the matmuls that it adds.
        plain = pair.backward_without(dropped)
        added = max(0, _multiplications(backward) - _multiplications(plain))
        time = int((_time(pair.forward) + _time(plain) + added) * (1 + PRICE_OF_CHUNKS))
    # Forward makes the peak only where it needs more than backward.
    whole, lean = max(first.forward), max(live.forward)
    is_lean = whole > max(live.backward) and lean < (1 - LEAST_GAIN) * whole
    return dataclasses.replace(
        level,
        held=Profile(live.saved),
        backward=Profile(live.backward_lives),
        time=time,
        lean_forward=Profile(live.forward_lives) if is_lean else None,
    )


def _live(
    pair: Rejoined, forward: GraphModule, backward: GraphModule, context: SplitContext
) -> Estimate:
    """The segment alone. `Course` counts what passes between segments."""
    is_for_inductor = context.compiler == "inductor"
    step = split_step(
        *(forward, backward, len(pair.results), Boundary()),
        is_for_inductor=is_for_inductor,
        caller_holds_outputs=False,
    )
    saved = outputs(forward.graph)[len(pair.results) :]
    given = dict(zip(_inputs(pair.backward), _inputs(backward), strict=True))
    handed = {given[pair.received[i]]: n for i, n in enumerate(saved) if tensor_of(n) is not None}
    return _estimate(dataclasses.replace(step, saved=handed), context)


def _inputs(half: GraphModule) -> list[Node]:
    return half.graph.find_nodes(op="placeholder")


def _estimate(step: Step, context: SplitContext) -> Estimate:
    if context.compiler != "inductor":
        step = dataclasses.replace(step, fuses=False)
    return estimate(step)


def _time(half: GraphModule) -> int:
    return sum(map(work, half.graph.nodes))


def _multiplications(half: GraphModule) -> int:
    return sum(map(multiplications, half.graph.nodes))


def _bytes(nodes: Sequence[Node]) -> int:
    return sum(nbytes(value_of(node)) for node in nodes if tensor_of(node) is not None)
