"""What `memory_budget="auto"` leaves to a step, and the line that tells the user."""

import contextvars
import logging
import os
import sys
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch.optim import Optimizer

from ... import config
from ...config import constants_for
from ...liveness.step_model import StepModel
from ...planning.budget import format_bytes
from ...planning.solver import fastest
from ..free_memory import free_bytes, release_freed, scattered_bytes, stop_splitting_large_blocks

log = logging.getLogger("fxpasses.auto")
log.setLevel(logging.INFO)

# Those that will follow this step, if a trainer has told.
upcoming_optimizers = contextvars.ContextVar[Sequence[Optimizer]]("fxpasses_optimizers", default=())
stepped_optimizers: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


class AutoBudget:
    """Memory is measured as each step starts, so whatever has appeared since the last is seen."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._free, self._is_tight = device, 0, False
        self._certain_state = self._scattered = 0
        self._released_for: object = None  # The sizes of that step.
        self._guessed_state: int | None = None  # None while no optimizer is known.
        self._logged: set[int] = set()  # The parameters of the models that have had their line.

    def measure(self) -> None:
        self._scattered = scattered_bytes(self._device)
        self._free = free_bytes(self._device) - constants_for(self._device).reserved_bytes
        known = upcoming_optimizers.get() or stepped_optimizers
        new = [each for each in known if each not in stepped_optimizers]
        states = [state_bytes(optimizer, self._device) for optimizer in new]
        self._certain_state = sum(size for size, is_certain in states if is_certain)
        self._guessed_state = (
            sum(s for s, is_certain in states if not is_certain) if known else None
        )

    def limits(self, model: StepModel) -> tuple[int, int]:
        """What a step is planned for, and what it may take if no plan reaches that.

        The first also leaves out optimizer state that is only guessed, and the allocator's gaps.
        """
        guessed = self._guessed_state
        if guessed is None:
            guessed = config.USUAL_OPTIMIZER_TENSORS * model.gradient_bytes()
        most = self._free - self._certain_state
        return usable(most - guessed - self._scattered, self._device), usable(most, self._device)

    def planned(self, model: StepModel, peak: int) -> None:
        """Once memory is tight, a step with new sizes starts from an empty cache of blocks."""
        self._is_tight |= peak > config.TIGHT_SHARE * self._free
        first = next((call for call in model.calls if not call.is_eager), None)
        sizes = first and (id(first.chain), first.sizes, len(stepped_optimizers))
        if self._is_tight and sizes and sizes != self._released_for:
            self._released_for = sizes
            stop_splitting_large_blocks(self._device)
            release_freed(self._device)

    def backward_starts(self, model: StepModel, limit: int) -> None:
        """The plan is whole only now."""
        parameters = {key for call in model.calls for key in call.parameters or call.weights}
        is_first, self._logged = self._logged.isdisjoint(parameters), self._logged | parameters
        if not is_first or int(os.environ.get("LOCAL_RANK", "0")) > 0:
            return
        ran, best = model.as_run(), fastest(model.open_costs, sys.maxsize)
        price = ran.time / best.time if best and best.time else 1
        line = (
            f'fxpasses: memory_budget="auto" chose {format_bytes(limit)}. This step is planned to '
            f"peak at {format_bytes(ran.peak)}, at {price:.2f} of the time with no limit "
            "(estimated)."
        )
        if ran.host_bytes:
            line += f" It offloads {format_bytes(ran.host_bytes)} to the host."
        if log.hasHandlers():
            log.info("%s", line)
        else:  # Python would drop it.
            print(line, file=sys.stderr)


def usable(free: int, device: torch.device) -> int:
    """It is rounded down by at most a percent, so that the solver's cache serves the next step."""
    size = max(0, int(free * constants_for(device).usable_share))
    return size >> (shift := max(0, size.bit_length() - 8)) << shift


def state_bytes(optimizer: Optimizer, device: torch.device) -> tuple[int, bool]:
    """Of the state that it has yet to make, and whether that is known or guessed."""
    total, kind = 0, type(optimizer)
    for group in optimizer.param_groups:
        tensors = config.USUAL_OPTIMIZER_TENSORS + bool(group.get("amsgrad"))
        tensors = bool(group["momentum"]) if kind is torch.optim.SGD else tensors
        weights = (w for w in group["params"] if w.requires_grad and not optimizer.state.get(w))
        total += tensors * _bytes_on(device, weights)
    return total, kind in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


def _bytes_on(device: torch.device, weights: Iterable[torch.Tensor]) -> int:
    shards = (getattr(weight, "to_local", weight.detach)() for weight in weights)
    return sum(shard.nbytes for shard in shards if shard.device == device)
