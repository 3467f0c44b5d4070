"""Completing a graph's report with what its compile did not show."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from . import _torch
from .aot import Hooks
from .passes import ContiguousBeforeView
from .pipeline import Pipeline
from .recording import Recorder
from .report import GraphReport
from .report_cache import StoredReport


def finished_record(
    hooks: Hooks,
    original: GraphModule,
    rewritten: GraphModule,
    build: Callable[..., Any],
    stored: StoredReport | None,
) -> GraphReport:
    """The report of a graph that `build` has compiled. On a cache hit no pass has run yet."""
    record = stored.load() if stored and not hooks.ran_joint_stage else None
    if record is None:
        assert hooks.recorder is not None
        with _torch.on_this_rank_alone():
            if not hooks.ran_joint_stage:
                build(rewritten, hooks=hooks, generate_code=False)
            if hooks.recorder.traced_passes:
                # The joint graph was already not stock's.
                hooks.recorder.stock = _trace_as_stock(hooks, hooks.recorder, original, build).ours
        record = hooks.recorder.finish()
        if stored:
            stored.store(record)
    return dataclasses.replace(record, label=_label())


def _trace_as_stock(
    hooks: Hooks, ours: Recorder, original: GraphModule, build: Callable[..., Any]
) -> Recorder:
    # Without the rule for views, the graph might not trace at all.
    views = [item for item in hooks.pipeline.passes if isinstance(item, ContiguousBeforeView)]
    recorder = Recorder(ours.activations, ours.is_for_inductor, compares=False)
    stock = Hooks(Pipeline(views), hooks.compiler, recorder, hooks.partitioner)
    build(original, hooks=stock, generate_code=False)
    return recorder


def _label() -> str:
    code = _torch.compiling_code()
    if code is None:
        return "graph"
    name = code.co_name.replace("torch_dynamo_resume_in_", "").replace("_at_", " from line ")
    is_generated = code.co_filename.startswith("<eval_with_key>")
    place = "an FX graph" if is_generated else Path(code.co_filename).name
    return f"{name} in {place}{'' if torch.is_grad_enabled() else ', no gradients'}"
