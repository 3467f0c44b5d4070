"""Running a graph's compiled segments, one after another."""

from collections.abc import Callable, Sequence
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


@dataclass
class Chain:
    links: Sequence[Link]
    results: Sequence[int | None]

    def __call__(self, *args: Any) -> list[Any]:
        values: dict[int | None, Any] = {None: None, **dict(enumerate(args))}
        unused: dict[torch.device, torch.Tensor] = {}
        refusal = _SecondDerivativeRefusal(args)
        for link in self.links:
            given = [values[slot] for slot in link.inputs]
            if link.seeds is not None:
                given.append(self._next_seeds(*link.seeds, unused))
            values.update(zip(link.outputs, link.function(*given), strict=True))
            for node in {getattr(values[slot], "grad_fn", None) for slot in link.outputs} - {None}:
                node.register_prehook(refusal)  # type: ignore[union-attr]
            if any(values[slot].requires_grad for slot in link.constant):
                raise FxPassesError(
                    "Dynamo traced a tensor as taking no gradient, but it takes one. "
                    "Leave CutIntoSegments out of passes="
                )
            for slot in link.finished:
                del values[slot]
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


class _SecondDerivativeRefusal:
    """AOTAutograd refuses one only if backward reads a tensor that leads to a gradient.

    The whole graph might have saved such an input where no segment does. So under `create_graph`
    this hook makes a segment's incoming gradients depend on the graph's inputs.
    """

    def __init__(self, inputs: Sequence[Any]) -> None:
        plain = (torch.Tensor, torch.nn.Parameter)
        trained = (t for t in inputs if type(t) in plain and t.requires_grad)
        self._anchors = [t if t.is_leaf else _zero_from(t) for t in trained]

    def __call__(self, gradients: Sequence[Any]) -> tuple[Any, ...] | None:
        if not torch.is_grad_enabled():
            return None
        zero = sum(_zero_from(anchor).real.cpu() for anchor in self._anchors)
        return tuple(each if each is None else (each + zero).to(each.dtype) for each in gradients)


def _zero_from(tensor: torch.Tensor) -> torch.Tensor:
    """It leads to `tensor`, but does not hold its memory."""
    return tensor.as_strided((0,), (1,)).sum()
