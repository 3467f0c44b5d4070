"""Compiling a graph with a recorder watching, and completing what that did not show."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from .. import _torch
from ..passes import ContiguousBeforeView, CutIntoSegments
from ..pipeline import Pipeline
from ..recording import Recorder
from ..report import GraphReport, json_format
from ..runtime.linked_copies import keeps_copies
from .compilation import Compilation
from .sidecar import Sidecar


def compile_and_record(
    compilation: Compilation, graph_module: GraphModule, recorder: Recorder
) -> tuple[Callable[..., Any], GraphReport]:
    key, place = compilation.cache_key(), recorder.place
    facts = key, place, keeps_copies()
    stored = Sidecar(graph_module, compilation.settings, *facts) if key else None
    original = _torch.graphs.copy_graph_module(graph_module)
    compiled = compilation.run(graph_module, recorder)
    # On a hit in AOTAutograd's cache only the traced stage has run.
    found = stored.load(json_format.loads) if stored and not recorder.saw_joint_stage else None
    record = found[0] if found else None
    if record is None:
        with _torch.partitioner.on_this_rank_alone():
            record = _completed(recorder, compilation, original)
        if stored:
            stored.store(json_format.dumps([record]))
    return compiled, dataclasses.replace(record, label=place.label)


def _completed(recorder: Recorder, compilation: Compilation, original: GraphModule) -> GraphReport:
    def traced_again(pipeline: Pipeline, **changes: Any) -> Recorder:
        again = Recorder(recorder.place, recorder.is_for_inductor)
        dry_run = dataclasses.replace(
            compilation, pipeline=pipeline, generates_code=False, **changes
        )
        dry_run.run(_torch.graphs.copy_graph_module(original), again)
        return again

    if not recorder.saw_joint_stage:
        recorder = traced_again(compilation.pipeline)
    if recorder.lost_stocks_graph:
        # Without the rule for views the graph might not trace, and without cuts it would be slow.
        needed = ContiguousBeforeView | CutIntoSegments
        passes = [p for p in compilation.pipeline.passes if isinstance(p, needed)]
        recorder.stock = traced_again(Pipeline(passes), budget=None).stock
    return recorder.finish()
