"""Running a graph's compiled segments, one after another."""

import contextvars
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .. import config
from ..errors import FxPassesError

# It gets a segment's index and the sizes that it told, before the next segment runs.
size_listener = contextvars.ContextVar[Callable[[int, Sequence[int]], None]]("fxpasses_listener")


class Link(NamedTuple):
    """Values go by their slots. The graph's inputs have the first."""

    function: Callable[..., Any]
    inputs: Sequence[int]
    outputs: Sequence[int]
    constant: Sequence[int]  # The outputs that later segments were compiled to give no gradient.
    finished: Sequence[int]  # What no later segment reads.
    seeds: tuple[torch.device, int] | None  # How many it reads, if it takes any.
    told: Sequence[int]  # The outputs that are sizes which depend on data.


@dataclass
class Chain:
    links: Sequence[Link]
    results: Sequence[int | None]

    def __call__(self, *args: Any) -> list[Any]:
        values: dict[int | None, Any] = {None: None, **dict(enumerate(args))}
        unused: dict[torch.device, torch.Tensor] = {}
        for index, link in enumerate(self.links):
            given = [values[slot] for slot in link.inputs]
            if link.seeds is not None:
                given.append(self._next_seeds(*link.seeds, unused))
            values.update(zip(link.outputs, link.function(*given), strict=True))
            if any(values[slot].requires_grad for slot in link.constant):
                raise FxPassesError(
                    "Dynamo traced a tensor as taking no gradient, but it takes one. "
                    "Leave CutIntoSegments out of passes="
                )
            for slot in link.finished:
                del values[slot]
            if link.told and (on_sizes := size_listener.get(None)) is not None:
                on_sizes(index, [values[slot] for slot in link.told])
        return [values[slot] for slot in self.results]

    def _next_seeds(
        self, device: torch.device, count: int, unused: dict[torch.device, torch.Tensor]
    ) -> torch.Tensor:
        most = config.MOST_SEEDS
        if not count:
            return torch.empty(most, dtype=torch.int64, device=device)
        if device not in unused:
            counts = (link.seeds for link in self.links if link.seeds is not None)
            total, limits = sum(n for on, n in counts if on == device), torch.iinfo(torch.int64)
            unused[device] = torch.empty(total + most, dtype=torch.int64, device=device)
            # The very call that stock Inductor makes for the whole graph.
            torch.randint(limits.min, limits.max, [total], out=unused[device][:total])
        seeds, unused[device] = unused[device][:most], unused[device][count:]
        return seeds
