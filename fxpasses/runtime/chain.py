"""Running a graph's compiled segments, one after another."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..errors import FxPassesError

# The length of a segment's input of seeds, which is fixed before it is known how many it reads.
MOST_SEEDS = 1024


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
            if link.told and (on_sizes := _on_sizes.get()) is not None:
                on_sizes(index, [values[slot] for slot in link.told])
        return [values[slot] for slot in self.results]

    def _next_seeds(
        self, device: torch.device, count: int, unused: dict[torch.device, torch.Tensor]
    ) -> torch.Tensor:
        if not count:
            return torch.empty(MOST_SEEDS, dtype=torch.int64, device=device)
        if device not in unused:
            counts = (link.seeds for link in self.links if link.seeds is not None)
            total, limits = sum(n for on, n in counts if on == device), torch.iinfo(torch.int64)
            unused[device] = torch.empty(total + MOST_SEEDS, dtype=torch.int64, device=device)
            # The very call that stock Inductor makes for the whole graph.
            torch.randint(limits.min, limits.max, [total], out=unused[device][:total])
        seeds, unused[device] = unused[device][:MOST_SEEDS], unused[device][count:]
        return seeds


OnSizes = Callable[[int, Sequence[int]], None]
_on_sizes = contextvars.ContextVar[OnSizes | None]("fxpasses_on_sizes", default=None)


@contextlib.contextmanager
def hearing_sizes(on_sizes: OnSizes) -> Iterator[None]:
    """It gets a segment's index and the sizes that it told, before the next segment runs."""
    token = _on_sizes.set(on_sizes)
    try:
        yield
    finally:
        _on_sizes.reset(token)
