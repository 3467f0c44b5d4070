"""The records of a backend's graphs, each at its place in the step, and the plan that ran."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ... import _torch
from ...graph.storage import storage_of
from ...graph.values import tensor_of
from ...liveness.calls import Call
from ...liveness.segment_chain import SegmentChain
from ...liveness.step_model import StepModel
from ...plan import Choice, Offload, Schedule
from ...planning.budget import Budget
from ...planning.refusal import shares_of_peak
from ...planning.solver import tradeoffs
from ..data import KEPT, GraphReport, HostPlan, SavedTensor, Share, StepPlan, Timeline, Tradeoff
from .recorder import Recorder, identity_of
from .usage import Place, thinned

RERUN = "the segment before runs again to compute it, to meet the budget"
OFFLOADED = "it is offloaded to the host, to meet the budget"
LABELS = {Offload.INPUT: ["with the input offloaded"], Offload.ALL: ["offloaded whole"]}


def _is_held_by_autograd(tensor: torch.Tensor) -> bool:
    kept = [t for t in _torch.state.saved_by(tensor.grad_fn) if type(t) is torch.Tensor]
    return storage_of(tensor) in map(storage_of, kept)


class Journal:
    def __init__(
        self, is_saved_by_its_maker: Callable[[Tensor], bool] = _is_held_by_autograd
    ) -> None:
        self._is_saved_by_its_maker = is_saved_by_its_maker
        self._entry_code: CodeType | None = None
        self._graphs: list[GraphReport] = []
        # A chain's place among the graphs, and what each of its segments can save.
        self._chains: dict[SegmentChain, tuple[int, Sequence[Sequence[SavedTensor]]]] = {}
        self._latest: tuple[StepModel, Schedule, Budget] | None = None

    def recorder_for(
        self, graph: GraphModule, inputs: Sequence[Any], is_inductor: bool
    ) -> Recorder:
        """For the graph that Dynamo is compiling. The first graph's inputs are the model's own."""
        code = _torch.dynamo.compiling_code()
        self._entry_code = self._entry_code or code
        later = enumerate(() if code is self._entry_code else inputs)
        activations = tuple(index for index, value in later if self._is_activation(value))
        is_last = _torch.dynamo.graph_break_stack(graph) is None
        return Recorder(Place(_label(code), activations, is_last), is_inductor, self.was_planned)

    def add(self, record: GraphReport, recorder: Recorder) -> None:
        if recorder.chain is not None:
            self._chains[recorder.chain] = len(self._graphs), recorder.saved_by_segment
        self._graphs.append(record)

    def was_planned(self, model: StepModel, budget: Budget) -> None:
        # A backend that only logs adds none.
        if any(call.chain in self._chains for call in model.calls):
            self._latest = model, model.as_run(), budget

    def graphs(self) -> list[GraphReport]:
        graphs = list(self._graphs)
        if self._latest is None:
            return graphs
        model, schedule, budget = self._latest
        # A graph that ran several times is shown as it ran first, when it dropped the most.
        firsts = {call.chain: call for call in reversed(model.calls) if call.chain in self._chains}
        for chain, call in firsts.items():
            index, saved = self._chains[chain]
            choices = [choice for each, _, _, choice in model.chosen(schedule) if each is call]
            graphs[index] = _without(graphs[index], _dropped(call, choices, saved))
        *_, last = (self._chains[call.chain][0] for call in model.calls if call.chain in firsts)
        graphs[last] = replace(graphs[last], plan=_step_plan(model, schedule, budget))
        return graphs

    def _is_activation(self, value: Any) -> bool:
        if tensor_of(value) is None or value.grad_fn is None:
            return False
        # A subclass may have no storage to compare.
        return not (type(value) is Tensor and self._is_saved_by_its_maker(value))


def _label(code: CodeType | None) -> str:
    if code is None:
        return "graph"
    name = code.co_name.replace("torch_dynamo_resume_in_", "").replace("_at_", " from line ")
    is_generated = code.co_filename.startswith("<eval_with_key>")
    place = "an FX graph" if is_generated else Path(code.co_filename).name
    return f"{name} in {place}{'' if torch.is_grad_enabled() else ', no gradients'}"


def _dropped(
    call: Call, choices: Sequence[Choice], saved: Sequence[Sequence[SavedTensor]]
) -> list[tuple[SavedTensor, str]]:
    found = []
    segments = zip(call.chain.options, call.chain.droppable, choices, saved, strict=False)
    for index, (own, inputs, choice, rows) in enumerate(segments):
        option = own.frontier[choice.option]
        fate = f"its segment is {' and '.join(option.labels)}, to meet the budget"
        fates = dict.fromkeys(option.dropped, fate)
        fates |= {slot: RERUN for slots in inputs.values() for slot in slots if choice.drops_input}
        fates |= dict.fromkeys(call.offloaded_slots(index, choice), OFFLOADED)
        by_name = {own.storages[slot]: fate for slot, fate in fates.items()}
        found += [(row, by_name[row.node]) for row in rows if row.node in by_name]
    return found


def _without(graph: GraphReport, dropped: Sequence[tuple[SavedTensor, str]]) -> GraphReport:
    staying = Counter(graph.saved_after) - Counter(row for row, _ in dropped)
    fates: dict[object, list[str]] = {}
    for row, fate in dropped:
        fates.setdefault(identity_of(row), []).append(fate)

    def revised(row: SavedTensor) -> SavedTensor:
        own = fates.get(identity_of(row)) if row.fate == KEPT else None
        return replace(row, fate=own.pop(0)) if own else row

    before = list(map(revised, graph.saved_before))
    after = [row for row in staying.elements() if row.nbytes]  # A ticket is no activation.
    return replace(graph, saved_before=before, saved_after=after)


def _step_plan(model: StepModel, chosen: Schedule, budget: Budget) -> StepPlan:
    def tradeoff(way: Schedule) -> Tradeoff:
        return Tradeoff(way.peak, round(way.time / ways[-1].time, 3) if way.time else 1.0)

    host = model.assumptions.host
    ways = tradeoffs(model.open_costs, model.assumptions.retains, host)
    segments, counts = [], Counter[str]()
    for call, _, option, choice in model.chosen(chosen):
        if not call.is_eager:
            plan = replace(option.plan, drops_input=choice.drops_input)
            offloads = choice.offloads.name.lower()
            segments.append(replace(plan, offloads=offloads, is_prefetched=choice.is_prefetched))
            counts.update([*option.labels, *["with the input recomputed"] * choice.drops_input])
            counts.update(LABELS.get(choice.offloads, ()))
    live, sums = list(model.timelines(chosen)), itertools.accumulate(chosen.offloaded)
    on_host = [[[n] * len(half) for half in halves] for n, halves in zip(sums, live, strict=True)]
    hosted = HostPlan(
        host.limit, chosen.host_bytes, round(chosen.hidden_share, 3), _joined(on_host)
    )
    used = ", ".join(f"{count} {label}" for label, count in counts.items())
    return StepPlan(
        limit=max(1, budget if isinstance(budget, int) else chosen.peak),
        chosen=tradeoff(chosen),
        tradeoffs=tuple(sorted({*map(tradeoff, (*ways, chosen))}, key=dataclasses.astuple)),
        means=f"Of {len(segments)} segment(s): {used or 'none recomputes more than it must'}.",
        at_peak=tuple(Share(*row) for row in shares_of_peak(model, chosen)),
        live=_joined(live),
        segments=tuple(segments),
        host=hosted if host.limit else HostPlan(),
    )


def _joined(segments: Sequence[Sequence[Sequence[int]]]) -> Timeline:
    """From each segment's forward and backward to the step's."""
    forward = [total for halves in segments for total in halves[0]]
    backward = [total for halves in reversed(segments) for total in halves[1]]
    return Timeline(*(thinned([*half, half[-1]]) for half in (forward, backward)))
