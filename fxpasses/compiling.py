"""Taking one of Dynamo's graphs through Inductor's front end, with the passes hooked in."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from . import _torch
from .analysis.layout import KEEP_STRIDES
from .analysis.nodes import graph_modules, outputs, tensor_of
from .analysis.views import is_forbidden
from .aot import Hooks
from .collector import collecting_rarely
from .errors import FxPassesError

aten = torch.ops.aten


def inductor_settings(mode: str | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The config that `torch.compile` would give stock Inductor."""
    modes = _torch.list_mode_options()
    if mode is not None and mode not in modes:
        raise FxPassesError(f"unknown mode {mode!r}; use one of {', '.join(modes)}")
    known = _torch.inductor_config.get_config_copy() if options else {}
    for name in options or ():
        if str(name).replace("-", "_") not in known:
            close = difflib.get_close_matches(str(name), known)
            raise FxPassesError(
                f"unknown option {name!r}; options are Inductor's, which "
                "torch._inductor.list_options() lists"
                + (f". Did you mean {' or '.join(close)}?" if close else "")
            )
    try:
        return _torch.InductorOptions(mode, options, None).config
    except RuntimeError as error:  # A value of the wrong type.
        raise FxPassesError(f"bad option: {error}") from error


def compile_graph(
    graph_module: GraphModule,
    inputs: Sequence[Any],
    hooks: Hooks,
    settings: Mapping[str, Any],
    *,
    key: str | None,
    generate_code: bool,
) -> Callable[..., Any]:
    """Run the joint and split stages. Without `generate_code` the graphs run eagerly."""

    @collecting_rarely()  # Backward is compiled later, when it first runs.
    def inner_compile(graph: GraphModule, example_inputs: Any, **options: Any) -> Any:
        if options.get("is_inference"):
            graph = _for_inference(graph, hooks)
        elif not options.get("is_backward"):
            saved = enumerate(outputs(graph.graph))
            kept = [i for i, node in saved if isinstance(node, Node) and KEEP_STRIDES in node.meta]
            _torch.keep_output_strides(graph, kept)
        if generate_code:
            # Inductor would pickle our decompositions into its cache key, fail, and not cache.
            options.pop("get_decomp_fn", None)
            return _torch.compile_fx_inner(graph, example_inputs, **options)
        for own_pass in _torch.post_grad_passes() if hooks.compiler == "eager" else ():
            own_pass(graph.graph)
        return _torch.as_output_code(_tolerating_any_strides(graph))

    with _torch.inductor_config.patch(dict(settings)):
        decompositions = hooks.pipeline.decompositions(_torch.inductor_decompositions())
    patches = {**settings, "custom_partitioner_fn": _torch.as_partitioner(hooks.partition, key)}
    # The cache of generated code is keyed on the rewritten graphs, so it is never stale.
    cached = generate_code and key is not None
    aot_patches = (
        {} if cached else {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
    )
    if any(map(is_forbidden, graph_module.graph.nodes)):
        # Folding constants, and replaying views after the graph, both take a copy for a view.
        patches["joint_graph_constant_folding"] = False
        aot_patches["view_replay_for_aliased_outputs"] = False
    with _torch.functorch_config.patch(aot_patches):
        return _torch.compile_fx(
            graph_module,
            inputs,
            inner_compile=inner_compile,
            config_patches=patches,
            decompositions=decompositions,
        )


def _for_inference(graph_module: GraphModule, hooks: Hooks) -> GraphModule:
    before = [tensor_of(node) for node in outputs(graph_module.graph)]
    graph_module = hooks.inference(graph_module)
    for index, node in enumerate(outputs(graph_module.graph)):
        result = tensor_of(node)
        if result is not None and result is not before[index]:
            _torch.revise_output_strides(graph_module, index, result)
    return graph_module


def _tolerating_any_strides(graph_module: GraphModule) -> GraphModule:
    """Eager kernels do not always return the strides that were traced."""
    for module in graph_modules(graph_module):
        for node in module.graph.find_nodes(op="call_function", target=aten.view.default):
            node.target = aten.reshape.default
        module.recompile()
    return graph_module
