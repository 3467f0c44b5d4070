"""Compiling a graph with a recorder watching, and completing what that did not show."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule

from .. import _torch
from ..passes.contiguous_before_view import ContiguousBeforeView
from ..passes.cut_into_segments import CutIntoSegments
from ..passes.infra import Pipeline
from ..report import json_format
from ..report.data import GraphReport
from ..report.recording.recorder import Recorder
from ..runtime.linked_copies import keeps_copies
from .compilation import Compilation
from .metadata_cache import MetadataCache


def compile_and_record(
    compilation: Compilation, graph_module: GraphModule, recorder: Recorder
) -> tuple[Callable[..., Any], GraphReport]:
    key, place = compilation.cache_key(graph_module), recorder.place
    facts = key, place, keeps_copies()
    stored = MetadataCache(graph_module, compilation.settings, *facts) if key else None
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
    return compiled, replace(record, label=place.label)


def _completed(recorder: Recorder, compilation: Compilation, original: GraphModule) -> GraphReport:
    def traced_again(pipeline: Pipeline, **changes: Any) -> Recorder:
        again = Recorder(recorder.place, recorder.is_for_inductor)
        without_code = replace(compilation, pipeline=pipeline, generates_code=False, **changes)
        without_code.run(_torch.graphs.copy_graph_module(original), again)
        return again

    if not recorder.saw_joint_stage:
        recorder = traced_again(compilation.pipeline)
    if recorder.lost_stocks_graph:
        # Without the rule for views the graph might not trace, and without cuts it would be slow.
        needed = ContiguousBeforeView | CutIntoSegments
        passes = [p for p in compilation.pipeline.passes if isinstance(p, needed)]
        recorder.stock = traced_again(Pipeline(passes), budget=None).stock
    return recorder.finish()
