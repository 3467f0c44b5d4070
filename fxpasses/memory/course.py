"""One of Dynamo's graphs as a stretch of a step: its segments, and what passes between them."""

import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from .. import _torch
from ..graph.nodes import outputs, tensor_of, value_of
from ..graph.segments import Segment
from ..graph.storage import tensors_in
from .data_sizes import DataSizes
from .device import allocated
from .handover import bytes_of
from .levels import Menu
from .schedule import Option, Pick, Stop

END = sys.maxsize // 2
NEVER = range(0)


class Claim(NamedTuple):
    """Memory that is alive beside some segments' halves, whatever levels they take."""

    node: Node
    nbytes: int
    forward: range
    backward: range
    is_gradient: bool = False


class Port(NamedTuple):
    """An input or an output of the whole graph."""

    index: int  # type: ignore[assignment]
    node: Node
    first: int  # The segment that makes it, or the first that saves it.
    last: int  # The last segment that reads it.


class Sized(NamedTuple):
    """A course at the sizes of one call."""

    stops: tuple[Stop, ...]
    claims: list[Claim]
    whole_forward: list[int]  # Each segment's peak if its forward returns all that can be saved.
    nbytes: dict[Node, int]  # Of each port.


class Course:
    def __init__(
        self, whole: GraphModule, segments: Sequence[Segment], menus: Sequence[Menu]
    ) -> None:
        self.graph, self.segments, self.menus = whole.graph, segments, menus
        self._maker = {n: i for i, segment in enumerate(segments) for n, *_ in segment.outputs}
        self._readers: dict[Node, list[int]] = {}
        self._savers: dict[Node, list[int]] = {}
        for i, (segment, menu) in enumerate(zip(segments, menus, strict=True)):
            for node in segment.inputs:
                self._readers.setdefault(node, []).append(i)
            saved = [segment.inputs[k] for k in menu.saved_inputs if k < len(segment.inputs)]
            for node in (*saved, *(segment.outputs[k][0] for k in menu.saved_outputs)):
                self._savers.setdefault(node, []).append(i)
        inputs = whole.graph.find_nodes(op="placeholder")
        self.inputs = [
            Port(index, node, self._savers.get(node, [END])[0], self._readers[node][-1])
            for index, node in enumerate(inputs)
            if tensor_of(node) is not None and node in self._readers
        ]
        self.outputs = [
            Port(index, node, self._maker[node], END)
            for index, node in enumerate(outputs(whole.graph))
            if node in self._maker and tensor_of(node) is not None
        ]
        devices = (value_of(port.node).device for port in self.inputs)
        self.device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
        self._places = _places_of_symbols(inputs)
        from_data = DataSizes(segments)
        self._told, self.unbounded = from_data.told, from_data.unbounded
        self._examples = from_data.examples
        self._symbols = [*self._places, *self._examples]
        # For each segment, from an output of the one before to its places among what is saved.
        self.remade = [self._remade(i) for i in range(len(segments))]
        self.sized = functools.lru_cache(maxsize=1024)(self._sized)

    def prepare(self, picks: Sequence[Pick]) -> bool:
        """Compile the forms that these need. Returns whether the figures have changed by that."""
        remakes = [pick.drops_input for pick in picks[1:]] + [False]
        needs = zip(self.menus, picks, remakes, strict=True)
        # Not `any`, which would stop at the first.
        changes = sum(menu.prepare(pick.level, again) for menu, pick, again in needs)
        if changes:
            self.sized.cache_clear()
        return bool(changes)

    def sizes_of(self, args: Sequence[Any]) -> tuple[int, ...]:
        """One that depends on data counts at the most that it can be."""
        places = self._places.values()
        sizes = (args[i] if dim is None else args[i].size(dim) for i, dim in places)
        return (*map(_torch.sizes.example_size, sizes), *self._examples.values())

    def before_told(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        """With the least for each size that will be told before anything else is made of it."""
        return (*sizes[: len(self._places)], *[1] * len(self._examples))

    def once_told(
        self, sizes: tuple[int, ...], segment: int, told: Sequence[int]
    ) -> tuple[int, ...]:
        known = dict(zip(self._told[segment], told, strict=True))
        return tuple(known.get(*pair) for pair in zip(self._symbols, sizes, strict=True))

    def assuming(self, sizes: tuple[int, ...]) -> Any:
        return _torch.sizes.assuming(dict(zip(self._symbols, sizes, strict=True)))

    def _remade(self, index: int) -> dict[int, list[int]]:
        remaking = self.menus[index - 1].remaking if index else None
        found: dict[int, list[int]] = {}
        segment = self.segments[index]
        for output in remaking.outputs if remaking else ():
            node = self.segments[index - 1].outputs[output][0]
            if self._readers.get(node) == self._savers.get(node) == [index]:
                places = self.menus[index].saved_inputs[segment.inputs.index(node)]
                found |= {output: places} if min(places) >= 0 else {}
        return found

    def remade_nodes(self, index: int) -> list[Node]:
        return [self.segments[index - 1].outputs[k][0] for k in self.remade[index]]

    def _sized(self, sizes: tuple[int, ...]) -> Sized:
        with self.assuming(sizes):
            menus = {id(menu): menu for menu in self.menus}
            options = {key: menu.options() for key, menu in menus.items()}
            forward = {key: menu.forward.bound() for key, menu in menus.items()}
            remaking = {
                key: Option(0, 0, menu.remaking.profile.bound(), menu.remaking.time)
                for key, menu in menus.items()
                if menu.remaking
            }
            stops = []
            for i, menu in enumerate(self.menus):
                stop = Stop(options[id(menu)])
                if size := sum(map(_bytes, self.remade_nodes(i))):
                    again = remaking[id(self.menus[i - 1])]
                    # The segment's incoming gradients wait meanwhile.
                    waiting = sum(_bytes(n) for n, *_ in self.segments[i].outputs if _trains(n))
                    again = again._replace(backward=again.backward + waiting)
                    stop = stop._replace(input_bytes=size, remaking=again)
                stops.append(stop)
            ports = {port.node: _bytes(port.node) for port in (*self.inputs, *self.outputs)}
            return Sized(tuple(stops), self._claims(), [forward[id(m)] for m in self.menus], ports)

    def _claims(self) -> list[Claim]:
        """Those of the values that pass between segments, and of their gradients."""
        claims = []
        remade = {node for i in range(len(self.segments)) for node in self.remade_nodes(i)}
        returned = {port.node for port in self.outputs}
        for node, maker in self._maker.items():
            size, last = _bytes(node), self._readers.get(node, [maker])[-1]
            if _trains(node):
                claims.append(Claim(node, size, NEVER, range(maker + 1, last), True))
            if node in self._savers and node not in remade and node not in returned:
                # What the maker saves of its own is in its profile.
                first = max(maker + 1, self._savers[node][0])
                claims.append(Claim(node, size, range(maker + 1, END), range(first, END)))
            elif node not in remade and node not in returned:
                claims.append(Claim(node, size, range(maker + 1, last + 1), NEVER))
        return claims


def _bytes(node: Node) -> int:
    return sum(allocated(bytes_of(node), tensor.device) for tensor in tensors_in([node])[:1])


def _trains(node: Node) -> bool:
    return getattr(value_of(node), "requires_grad", False)


def _places_of_symbols(inputs: Sequence[Node]) -> dict[Any, tuple[int, int | None]]:
    """For each symbolic size, an input that is it, or an input and the dimension that is."""
    places: dict[Any, tuple[int, int | None]] = {}
    for index, value in enumerate(map(value_of, inputs)):
        sizes = enumerate(value.shape) if tensor_of(value) is not None else [(None, value)]
        for dim, size in sizes:
            if isinstance(size, torch.SymInt) and _torch.sizes.expression(size).is_Symbol:
                places.setdefault(_torch.sizes.expression(size), (index, dim))
    return places
