"""What runs in place of one of Dynamo's graphs under a budget."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import _torch
from ..memory.agenda import Call
from ..memory.budget import Budget
from ..memory.course import Course
from .chain import hearing_sizes
from .eager_code import between_eager_code
from .forms import visiting
from .ledger import Ledger, OnPlan, ledger_for, waiting_parameters


@dataclass
class WithinBudget:
    function: Callable[..., Any]
    course: Course
    budget: Budget
    on_plan: OnPlan
    ends_in_graph_break: bool

    def __post_init__(self) -> None:
        _count_optimizer_steps()

    def __call__(self, *args: Any) -> Sequence[Any]:
        if _torch.dynamo.is_ddp_bucket():  # DDP is trying it on fake tensors.
            return self.function(*args)
        ledger = ledger_for(self.budget, self.course.device)
        with between_eager_code() as scope, ledger.lock:
            call = Call(self.course, args)
            try:
                return self._run(call, args, ledger, scope)
            except BaseException:
                ledger.withdraw(call)  # The traceback would keep it waiting.
                raise

    def _run(self, call: Call, args: Sequence[Any], ledger: Ledger, scope: object) -> Sequence[Any]:
        call.sizes = self.course.before_told(call.sizes)
        visits = ledger.admit(call, scope, self.on_plan, breaks=self.ends_in_graph_break)
        if not visits:
            return self.function(*args)

        def on_sizes(segment: int, told: Sequence[int]) -> None:
            call.sizes, call.ran = self.course.once_told(call.sizes, segment, told), segment + 1
            ledger.plan(holds_outputs=not self.ends_in_graph_break)

        pairs = zip(visits, self.course.menus, strict=True)
        with (
            visiting([None if call.is_hooked else v for v, menu in pairs if menu.num_saved]),
            hearing_sizes(on_sizes),
        ):
            results = self.function(*args)
        call.returned(dict(enumerate(results)))
        call.ran = len(visits)
        return results


@functools.cache
def _count_optimizer_steps() -> None:
    """A fused optimizer bumps no version counter, so backward would read new weights unawares."""

    @torch.compiler.disable
    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if read := waiting_parameters():
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            stepped = [each for each in weights if id(each) in read and each.grad is not None]
            torch.autograd.graph.increment_version(stepped)

    register_optimizer_step_post_hook(after_step)
