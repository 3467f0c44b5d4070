"""The records of a backend's graphs, and what a budget made of the latest step over them."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

from ..memory.agenda import Agenda
from ..memory.budget import Budget, make_up, within
from ..memory.course import Course
from ..memory.schedule import Pick, Schedule, lowest, tradeoffs
from ..report import GraphReport, SavedTensor, Share, StepPlan, Timeline, Tradeoff
from ..report.data import KEPT
from .recorder import Recorder, identity_of
from .usage import thinned

REPEATED = "backward repeats it, to meet the budget"
IN_CHUNKS = "backward repeats it, with wide rows in chunks, to meet the budget"
REMADE = "the segment before runs again to make it, to meet the budget"


class Journal:
    def __init__(self) -> None:
        self._graphs: list[GraphReport] = []
        # A course's place among the graphs, and what each of its segments can save.
        self._courses: dict[Course, tuple[int, Sequence[Sequence[SavedTensor]]]] = {}
        self._latest: tuple[Agenda, Budget] | None = None

    def add(self, record: GraphReport, recorder: Recorder) -> None:
        if recorder.course is not None:
            self._courses[recorder.course] = len(self._graphs), recorder.saved_by_segment
        self._graphs.append(record)

    def was_planned(self, agenda: Agenda, budget: Budget) -> None:
        # A backend that only logs adds none.
        if any(call.course in self._courses for call in agenda.calls):
            self._latest = agenda, budget

    def graphs(self) -> list[GraphReport]:
        graphs = list(self._graphs)
        if self._latest is None:
            return graphs
        agenda, budget = self._latest
        stops = tuple(stop._replace(picked=None) for stop in agenda.stops)
        schedule = within(stops, budget) or lowest(stops)
        # A graph that ran several times is shown as it ran first, when it dropped the most.
        picks = {call.course: own for call, own in reversed(agenda.picks_by_call(schedule))}
        for course in picks.keys() & self._courses.keys():
            index, saved = self._courses[course]
            graphs[index] = _without(graphs[index], _dropped(course, picks[course], saved))
        *_, last = (self._courses[c.course][0] for c in agenda.calls if c.course in self._courses)
        plan = _plan(agenda, schedule, budget, tradeoffs(stops))
        graphs[last] = dataclasses.replace(graphs[last], plan=plan)
        return graphs


def _dropped(
    course: Course, picks: Sequence[Pick], saved: Sequence[Sequence[SavedTensor]]
) -> list[tuple[SavedTensor, str]]:
    found = []
    for menu, remade, pick, rows in zip(course.menus, course.remade, picks, saved, strict=False):
        level = menu.levels[pick.level]
        fates = dict.fromkeys(level.dropped, IN_CHUNKS if level.is_chunked else REPEATED)
        fates |= {place: REMADE for each in remade.values() for place in each if pick.drops_input}
        by_name = {menu.saved[place]: fate for place, fate in fates.items()}
        found += [(row, by_name[row.node]) for row in rows if row.node in by_name]
    return found


def _without(graph: GraphReport, dropped: Sequence[tuple[SavedTensor, str]]) -> GraphReport:
    staying = Counter(graph.saved_after) - Counter(row for row, _ in dropped)
    fates: dict[object, list[str]] = {}
    for row, fate in dropped:
        fates.setdefault(identity_of(row), []).append(fate)

    def revised(row: SavedTensor) -> SavedTensor:
        own = fates.get(identity_of(row)) if row.fate == KEPT else None
        return dataclasses.replace(row, fate=own.pop(0)) if own else row

    before = list(map(revised, graph.saved_before))
    after = [row for row in staying.elements() if row.nbytes]  # A ticket is no activation.
    return dataclasses.replace(graph, saved_before=before, saved_after=after)


def _plan(agenda: Agenda, chosen: Schedule, budget: Budget, ways: Sequence[Schedule]) -> StepPlan:
    def tradeoff(way: Schedule) -> Tradeoff:
        return Tradeoff(way.peak, round(way.time / ways[-1].time, 3) if way.time else 1.0)

    forward, backward = ([n for part in half for n in part] for half in agenda.halves(chosen))
    return StepPlan(
        limit=max(1, chosen.peak) if budget == "min" else budget,
        chosen=tradeoff(chosen),
        tradeoffs=tuple(sorted({*map(tradeoff, (*ways, chosen))}, key=dataclasses.astuple)),
        means=_means(agenda, chosen),
        at_peak=tuple(Share(*row) for row in make_up(agenda, chosen)),
        live=Timeline(thinned([*forward, forward[-1]]), thinned([*backward, backward[-1]])),
    )


def _means(agenda: Agenda, schedule: Schedule) -> str:
    counts: Counter[str] = Counter()
    for (call, index), pick in zip(agenda.places, schedule.picks, strict=True):
        levels = call.course.menus[index].levels
        level = levels[pick.level]
        is_whole = bool(level.dropped) and level.dropped == levels[-1].dropped
        counts["repeated in part"] += bool(level.dropped) and not is_whole
        counts["repeated whole"] += is_whole
        counts["in chunks"] += level.is_chunked
        counts["with the input made again"] += pick.drops_input
    used = ", ".join(f"{count} {text}" for text, count in counts.items() if count)
    total = sum(not call.is_eager for call, _ in agenda.places)
    return f"Of {total} segment(s): {used or 'none repeats more than it must'}."
