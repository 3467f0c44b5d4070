"""What runs in place of one of Dynamo's graphs under a budget."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ... import _torch
from ...liveness.calls import Call
from ...liveness.segment_chain import SegmentChain
from ...planning.budget import Budget
from ...scoped import setting
from ..chain import size_listener
from ..offload.pool import PinnedPool
from .auto import stepped_optimizers
from .eager_code import between_eager_code, count_as_eager, is_watched
from .entry import OnPlan
from .manager import BudgetManager, manager_for, waiting_parameters
from .segment_state import upcoming


@dataclass
class WithinBudget:
    function: Callable[..., Any]
    chain: SegmentChain
    budget: Budget
    on_plan: OnPlan | None
    holds_outputs: bool  # What a graph returns at a break seldom outlives the compiled call.
    written: Sequence[int]  # The inputs that it may write to.
    pool: PinnedPool | None

    def __post_init__(self) -> None:
        _count_optimizer_steps()

    def __call__(self, *args: Any) -> Sequence[Any]:
        if _torch.dynamo.is_ddp_bucket():  # DDP is trying it on fake tensors.
            return self.function(*args)
        manager = manager_for(self.budget, self.chain.device)
        with (
            between_eager_code(manager, args, [args[i] for i in self.written]) as scope,
            manager.lock,
        ):
            call = Call(self.chain, args, self.pool.bus if self.pool else None)
            try:
                results = self._run(call, args, manager, scope)
            except BaseException:
                manager.withdraw(call)  # The traceback would keep it waiting.
                raise
            if not call.has_backward:
                count_as_eager(results, args)
            return results

    def _run(self, call: Call, args: Sequence[Any], manager: BudgetManager, scope: object) -> Any:
        call.sizes = self.chain.symbols.before_told(call.sizes)
        if not (
            states := manager.admit(call, scope, self.on_plan, self.pool if call.bus else None)
        ):
            return self.function(*args)
        # The end of the compiled call makes up for a plan that is left out.
        if not (is_watched() and manager.claim(call, sum(call.sized.whole_forward))):
            manager.plan(holds_outputs=self.holds_outputs)

        def on_sizes(segment: int, told: Sequence[int]) -> None:
            call.sizes = self.chain.symbols.once_told(call.sizes, segment, told)
            call.ran = segment + 1
            manager.plan(holds_outputs=self.holds_outputs)

        pairs = zip(states, self.chain.options, strict=True)
        watching = [None if call.is_hooked else state for state, options in pairs if options.names]
        with setting(upcoming, iter(watching)), setting(size_listener, on_sizes):
            results = self.function(*args)
        call.returned(dict(enumerate(results)))
        call.ran = len(states)
        return results


@functools.cache
def _count_optimizer_steps() -> None:
    """A fused optimizer bumps no version counter, so backward would read new weights unawares."""

    @torch.compiler.disable
    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        stepped_optimizers.add(optimizer)
        if read := waiting_parameters():
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            stepped = [each for each in weights if id(each) in read and each.grad is not None]
            torch.autograd.graph.increment_version(stepped)

    register_optimizer_step_post_hook(after_step)
