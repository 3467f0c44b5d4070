"""The peak of a model's step at any batch and length: as planned, and under checkpointing."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from .. import _torch
from ..backend.compilation import Compilation, for_any_length
from ..errors import FxPassesError
from ..graph.nodes import aten
from ..integrations.pretrained import checkpointing_name, pretrained_models, training_without_cache
from ..integrations.settings import mark_sequences
from ..liveness.calls import Call, EagerCall
from ..liveness.segment_chain import SegmentChain
from ..liveness.step_model import StepModel
from ..ops.dispatch import EagerMode, new_tensors, plain_tensors
from ..passes import pipeline_of
from ..passes.infra import Observer
from ..plan import NO_HOST, SegmentCosts
from ..planning.solver import fastest, lowest
from ..runtime.meta_device import fusing_attention, meta_as_gpu
from ..runtime.offload.pool import pool_for
from ..scoped import collecting_rarely

ROWS = 2  # Of the example. Dynamo would make a constant of 1.


def _loss(model: Any, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return model(input_ids=tokens, attention_mask=mask, labels=tokens).loss


def _batch(rows: int, length: int) -> list[torch.Tensor]:
    return [torch.ones(rows, length, dtype=torch.int64, device="meta") for _ in range(2)]


class PlannedStep(Observer):
    """It is traced once with symbolic sizes, as `prepare` would trace it."""

    def __init__(self, model: Any, length: int, host_budget: int | None) -> None:
        self._length = max(length, ROWS + 1)
        self._pool = pool_for(host_budget, torch.device("meta"))
        self._host = self._pool.host() if self._pool else NO_HOST
        batch = _batch(ROWS, self._length)
        mark_sequences(batch)
        with (
            collecting_rarely(),
            training_without_cache(pretrained_models(model)),
            _torch.dynamo.scratch_dynamo([_loss.__code__]) as isolation,
        ):
            torch.compile(_loss, backend=self._trace, fullgraph=True, **isolation)(model, *batch)
        if self._length not in self._example:
            raise FxPassesError("the model traces only for one length, so no other can be sized")

    def listener_for(self, chain: SegmentChain) -> None:
        self._chain = chain

    def least_peak(self, rows: int, length: int) -> int:
        return lowest(self._costs(rows, length), host=self._host).peak

    def fastest_within(self, room: int, rows: int, length: int) -> tuple[float | None, int]:
        """Its time as a ratio to the plan with no limit, and the bytes that it offloads."""
        costs = self._costs(rows, length)
        plan, best = fastest(costs, room, host=self._host), fastest(costs, sys.maxsize)
        return (plan.time / best.time, plan.host_bytes) if plan and best else (None, 0)

    def _trace(self, graph_module: GraphModule, inputs: Sequence[Any]) -> Any:
        original = _torch.graphs.copy_graph_module(graph_module)
        with for_any_length(graph_module), meta_as_gpu(inputs):
            Compilation(pipeline_of(None), "inductor", {}, inputs, False, "min").run(
                graph_module, self
            )

        def run(*args: Any) -> Any:
            self._call = Call(self._chain, args, self._pool.bus if self._pool else None)
            self._example = self._call.sizes
            with torch.no_grad():
                return original.forward(*args)

        return run

    def _costs(self, rows: int, length: int) -> tuple[SegmentCosts, ...]:
        sizes = {ROWS: rows, self._length: length}
        self._call.sizes = tuple(sizes.get(size, size) for size in self._example)
        return StepModel([self._call]).costs


def checkpointed_peak(model: Any, rows: int, length: int) -> int:
    """Of an eager step with every block checkpointed, on rows with no padding."""
    name = checkpointing_name(model)
    if model.supports_gradient_checkpointing and not getattr(model, f"is_{name}"):
        getattr(model, f"{name}_enable")({"use_reentrant": False})
    batch = _batch(rows, length)
    with (
        training_without_cache(pretrained_models(model)),
        fusing_attention(),
        _Counter() as counter,
    ):
        _loss(model, *batch).backward()
    return counter.counted.peak


class _Counter(EagerMode):
    def __init__(self) -> None:
        super().__init__()
        self.counted = EagerCall()

    def call(self, op: Any, args: Any, kwargs: Any) -> Any:
        if (
            op is aten._local_scalar_dense.default
            and args[0].is_meta
            and args[0].dtype is torch.bool
        ):
            return True  # The model asks whether it can do without a mask.
        result = op(*args, **kwargs)
        for tensor in new_tensors(result, plain_tensors((args, kwargs))):
            self.counted.count(tensor, (), "")
        return result
