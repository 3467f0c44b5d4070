"""A whole step as the planner sees it: the calls of compiled graphs that wait for backward."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .. import _torch
from ..graph.nodes import tensor_of, value_of
from ..graph.storage import storage_of
from .allocation import totals_of
from .course import END, NEVER, Claim, Course, Port, Sized
from .schedule import Option, Pick, Schedule, Stop


class Call:
    """One call of a graph. It knows its tensors by their storages, and keeps none alive."""

    is_eager = False

    def __init__(self, course: Course, args: Sequence[Any]) -> None:
        self.course, self.sizes = course, course.sizes_of(args)
        self.picks: Sequence[Pick] = ()
        self.ran = 0  # How many of its segments have run forward.
        self.parameters = {id(arg) for arg in args if isinstance(arg, torch.nn.Parameter)}
        # The user's hooks may keep nothing of what is saved, and expect the same of each call.
        self.is_hooked = _torch.tensors.has_saved_tensor_hooks()
        trained = [port for port in course.inputs if args[port.index].requires_grad]
        self.weights = {id(args[p.index]): p for p in trained if args[p.index].is_leaf}
        made = (port for port in course.inputs if id(args[port.index]) not in self.weights)
        self.inputs = [
            (port, _identity(args[port.index]), args[port.index].requires_grad) for port in made
        ]
        self.outputs: list[tuple[Port, Any]] = [(port, object()) for port in course.outputs]

    @property
    def sized(self) -> Sized:
        return self.course.sized(self.sizes)

    @property
    def has_backward(self) -> bool:
        return any(menu.num_saved for menu in self.course.menus)

    def made(self) -> set[Hashable]:
        """For eager code: the storages that it counts by itself."""
        return set()

    def bytes_by_line(self) -> Counter[str]:
        """For eager code: what it holds."""
        return Counter()

    def returned(self, results: Mapping[int, Any]) -> None:
        """By index. One that is not given counts as held through all of backward."""
        self.outputs = [
            (port, _identity(results[port.index]) if port.index in results else key)
            for port, key in self.outputs
        ]


class Share(NamedTuple):
    """A part of a peak."""

    node: Node
    nbytes: int
    kind: str
    call: Call  # Its sizes are the node's.


@dataclass(frozen=True)
class Outlook:
    """What is known, or assumed, of the step's backward."""

    holds_outputs: bool = True  # Whether the caller keeps the outputs that are alive now.
    is_hopeful: bool = False  # Whether eager code's backward is left out for now.
    is_certain: bool = False  # Backward has started, so what no graph saved is the caller's.
    retains: bool = False  # With `retain_graph`, backward frees nothing that was saved.
    earlier_gradients: int = 0  # The bytes that such a backward has left.
    adds_to_those: bool = False  # Whether the weights' gradients then take no more.


class Agenda:
    def __init__(self, calls: Sequence[Call], outlook: Outlook | None = None) -> None:
        self.calls, self.outlook = calls, outlook or Outlook()
        self.places = [(call, i) for call in calls for i in range(len(call.sized.stops))]
        self._claims = list(self._all_claims())
        length = len(self.places)
        before = self.outlook.earlier_gradients, range(END)
        forward = [before, *((claim.nbytes, claim.forward) for claim in self._claims)]
        backward = [before, *((claim.nbytes, self._in_backward(claim)) for claim in self._claims)]
        totals = totals_of(forward, length), totals_of(backward, length)
        self.stops = tuple(map(self._stop, self.places, *totals))

    def asks_no_more_than(self, other: "Agenda") -> bool:
        """Whether a schedule for `other` also does for this one's backward."""
        planned = dict(zip(other.places, other.stops, strict=True))
        return self.outlook.retains <= other.outlook.retains and all(
            place in planned
            and stop.beside_backward <= planned[place].beside_backward
            and all(map(_takes_no_more, stop.options, planned[place].options))
            for place, stop in zip(self.places, self.stops, strict=True)
        )

    def take_forward_from(self, other: "Agenda") -> None:
        """What has died since `other` was planned was alive in forward all the same."""
        earlier = dict(zip(other.places, other.stops, strict=True))
        self.stops = tuple(
            stop._replace(beside_forward=earlier.get(place, stop).beside_forward)
            for place, stop in zip(self.places, self.stops, strict=True)
        )

    def needs_lean(self, schedule: Schedule, place: int) -> bool:
        """Whether the segment's forward itself has to leave out what is dropped."""
        (call, index), level = self.places[place], schedule.picks[place].level
        beside = schedule.forward[place] - self.stops[place].options[level].forward
        has_lean = call.course.menus[index].levels[level].lean_forward is not None
        return has_lean and beside + call.sized.whole_forward[index] > schedule.peak

    def picks_by_call(self, schedule: Schedule) -> list[tuple[Call, list[Pick]]]:
        picks = iter(schedule.picks)
        return [(call, [next(picks) for _ in call.course.menus]) for call in self.calls]

    def halves(self, schedule: Schedule) -> tuple[list[list[int]], list[list[int]]]:
        """The bytes over each segment's forward, and over each backward in the order they run."""
        forward, backward = [], []
        peaks = zip(schedule.forward, schedule.backward, strict=True)
        for (call, i), pick, (early, late) in zip(self.places, schedule.picks, peaks, strict=True):
            menu = call.course.menus[i]
            level = menu.levels[pick.level]
            with call.course.assuming(call.sizes):
                forward.append(_raised_to(early, (level.lean_forward or menu.forward).totals()))
                backward.append(_raised_to(late, level.backward.totals()))
        return forward, backward[::-1]

    def running_at_peak(self, schedule: Schedule) -> set[Call]:
        """The calls that have started by then, and whose backward is not over."""
        return {call for call, _ in self.places[: schedule.peak_at[1] + 1]}

    def shares(self, schedule: Schedule) -> list[Share]:
        """What is alive at the schedule's peak."""
        is_forward, place = schedule.peak_at
        owners = {call.course.graph: call for call in self.calls}
        found = [
            Share(
                *claim[:2], "gradient" if claim.is_gradient else "saved", owners[claim.node.graph]
            )
            for claim in self._claims
            if place in (claim.forward if is_forward else self._in_backward(claim))
            and isinstance(claim.node, Node)
            and claim.nbytes
        ]
        is_all_held = self.outlook.retains and not is_forward
        for at, ((call, i), pick) in enumerate(zip(self.places, schedule.picks, strict=True)):
            if (at > place and not is_all_held) or (call.is_hooked and at != place):
                continue
            menu = call.course.menus[i]
            level = menu.levels[pick.level]
            running = (level.lean_forward or menu.forward) if is_forward else level.backward
            with call.course.assuming(call.sizes):
                lives = (level.held if at != place else running).at_peak()
            kind = "saved" if at != place else "in use"
            found += [Share(life.node, life.nbytes, kind, call) for life in lives]
            if self.stops[at].input_bytes and (at == place or not pick.drops_input):
                node = call.course.remade_nodes(i)[0]
                found.append(Share(node, self.stops[at].input_bytes, "saved", call))
        return found

    def _stop(self, place: tuple[Call, int], forward: int, backward: int) -> Stop:
        call, index = place
        stop = call.sized.stops[index]
        if call.is_hooked:
            stop = Stop((stop.options[0]._replace(held=0),))
        elif call.is_eager and self.outlook.is_hopeful:
            stop = Stop((stop.options[0]._replace(backward=0),))
        picked = (call.picks or [Pick()])[index] if index < call.ran else None
        return stop._replace(beside_forward=forward, beside_backward=backward, picked=picked)

    def _in_backward(self, claim: Claim) -> range:
        stays = self.outlook.retains and claim.backward and not claim.is_gradient
        return range(END) if stays else claim.backward

    def _all_claims(self) -> Iterator[Claim]:
        start = 0
        makers: dict[Hashable, tuple[int, Claim]] = {}
        read: Counter[Hashable] = Counter()
        weights: dict[int, Claim] = {}
        saved: set[Hashable] = set()
        eagers = {key for call in self.calls for key in call.made()}
        for call in self.calls:
            sized = call.sized
            for claim in sized.claims:
                halves = (range(start + r.start, start + r.stop) for r in claim[2:4])
                if not call.is_hooked or claim.is_gradient:
                    yield claim._replace(forward=next(halves), backward=next(halves))
            for weight, port in call.weights.items():
                # It exists from the backward of its last use, whose profile has it.
                size = sized.nbytes[port.node]
                weights[weight] = Claim(port.node, size, NEVER, range(start + port.last), True)
            for port, key, has_gradient in call.inputs:
                size, first = sized.nbytes[port.node], start + port.first
                if has_gradient:
                    since = makers[key][0] + 1 if key in makers else start
                    yield Claim(port.node, size, NEVER, range(since, start + port.last), True)
                is_new = key not in makers and key not in eagers and not read[key]
                if has_gradient and is_new and not call.is_hooked:
                    yield Claim(port.node, size, range(first, END), range(first, END))
                read[key] += 1
                saved |= {key} if port.first < END else set()
            for port, key in call.outputs:
                # The caller may hold it through all of backward.
                made, size = start + port.first, sized.nbytes[port.node]
                if key not in makers and not read[key]:
                    makers[key] = made, Claim(port.node, size, range(made + 1, END), range(END))
            start += len(sized.stops)
        yield from () if self.outlook.adds_to_those else weights.values()
        for key, (_, claim) in makers.items():
            is_loss = not value_of(claim.node).ndim  # That is held, and too small to matter.
            if isinstance(key, _torch.StorageWeakRef) and key.expired() and not is_loss:
                continue
            if key in saved or (read[key] and not self.outlook.is_certain):
                claim = claim._replace(backward=claim.forward)
            is_let_go = not (self.outlook.holds_outputs or is_loss)
            yield claim._replace(backward=NEVER) if is_let_go and key not in saved else claim


def _takes_no_more(option: Option, other: Option) -> bool:
    return option.held <= other.held and option.backward <= other.backward


def _raised_to(peak: int, totals: list[int]) -> list[int]:
    beside = peak - max(totals)
    return [max(0, total + beside) for total in totals]


def _identity(tensor: torch.Tensor) -> Hashable:
    """A subclass may have no storage."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor_of(tensor) is not None
    return storage_of(tensor) if is_plain else id(tensor)
