"""Every private torch import and version difference.

Symbols load on first use, so importing fxpasses imports neither Dynamo nor Inductor, both of
which patch torch as they load.
"""

import contextlib
import functools
import importlib
import inspect
import operator
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from .errors import FxPassesError

OLDEST_TORCH = (2, 11)

TORCH = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))

if TORCH < OLDEST_TORCH:
    raise FxPassesError(
        f"fxpasses needs torch {OLDEST_TORCH[0]}.{OLDEST_TORCH[1]} or newer, "
        f"and found {torch.__version__}"
    )

SYMBOLS = {
    "ARCHIVE_VERSION": "torch.export.pt2_archive.constants:ARCHIVE_VERSION_VALUE",
    "SCHEMA_VERSION": "torch._export.serde.schema:SCHEMA_VERSION",
    "CustomOpDef": "torch._library.custom_ops:CustomOpDef",
    "CustomPartitionerFn": "torch._inductor.custom_graph_pass:CustomPartitionerFn",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "GuardOnData": "torch.fx.experimental.symbolic_shapes:GuardOnDataDependentSymNode",
    "FunctionalTensorMode": "torch._subclasses.functional_tensor:FunctionalTensorMode",
    "GraphLowering": "torch._inductor.graph:GraphLowering",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "InductorOptions": "torch:_TorchCompileInductorWrapper",
    "InstructionTranslator": "torch._dynamo.symbolic_convert:InstructionTranslator",
    "LazyGraphModule": "torch.fx._lazy_graph_module:_LazyGraphModule",
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "OutputCode": "torch._inductor.output_code:OutputCode",
    "PlainAOTOutput": "torch._functorch._aot_autograd.descriptors:PlainAOTOutput",
    "ShortenTraceback": "torch._dynamo.exc:ShortenTraceback",
    "StorageWeakRef": "torch.multiprocessing.reductions:StorageWeakRef",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "active_modes": "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    "cache_dir": "torch._inductor.runtime.cache_dir_utils:cache_dir",
    "cache_entries": "torch._dynamo.eval_frame:_debug_get_cache_entry_list",
    "cleanup_recompute_tags": "torch._functorch.partitioners:cleanup_recompute_tags",
    "compile_fx": "torch._inductor.compile_fx:compile_fx",
    "compile_fx_inner": "torch._inductor.compile_fx:compile_fx_inner",
    "compute_view_strides": "torch._subclasses.fake_impls:_compute_stride",
    "cse": "torch._functorch.compile_utils:fx_graph_cse",
    "dynamo_config": "torch._dynamo:config",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "fake_tensors": "torch._subclasses.fake_tensor:",
    "functorch_config": "torch._functorch.config:",
    "get_decompositions": "torch._decomp:get_decompositions",
    "get_proxy_mode": "torch.fx.experimental.proxy_tensor:get_proxy_mode",
    "get_proxy_slot": "torch.fx.experimental.proxy_tensor:get_proxy_slot",
    "inductor_config": "torch._inductor.config:",
    "inductor_decompositions": "torch._inductor.decomposition:select_decomp_table",
    "inductor_prims": "torch._inductor.inductor_prims:",
    "is_wrapper_subclass": "torch.utils._python_dispatch:is_traceable_wrapper_subclass_type",
    "list_mode_options": "torch._inductor:list_mode_options",
    "load_pt2": "torch.export.pt2_archive._package:load_pt2",
    "make_fx": "torch.fx.experimental.proxy_tensor:make_fx",
    "min_cut_partition": "torch._functorch.partitioners:min_cut_rematerialization_partition",
    "partitioner_op_list": "torch._functorch.partitioners:get_default_op_list",
    "pgo": "torch._dynamo.pgo:",
    "pytree": "torch.utils._pytree:",
    "reparametrized": "torch.nn.utils.stateless:_reparametrize_module",
    "replaying_views": "torch.autograd:_force_original_view_tracking",
    "reset_code": "torch._C._dynamo.eval_frame:reset_code",
    "set_versions": "torch._C._autograd:_unsafe_set_version_counter",
    "statically_known_true": "torch.fx.experimental.symbolic_shapes:statically_known_true",
    "set_grad_enabled": "torch._C:_set_grad_enabled",
    "suggest_memory_format": "torch._prims_common:suggest_memory_format",
    "unimplemented": "torch._dynamo.exc:unimplemented",
    "without_autocast": "torch._C:_DisableAutocast",
}


def _load(name: str) -> Any:
    if name not in SYMBOLS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, _, attribute = SYMBOLS[name].partition(":")
    try:
        value = importlib.import_module(module)
        value = getattr(value, attribute) if attribute else value
    except (ImportError, AttributeError) as error:
        raise FxPassesError(
            f"fxpasses needs {SYMBOLS[name]}, which torch {torch.__version__} does not have"
        ) from error
    globals()[name] = value
    return value


def __getattr__(name: str) -> Any:
    return _load(name)


def _get(name: str) -> Any:
    return globals()[name] if name in globals() else _load(name)


# Operators and tensors


def schema(op: Any) -> Any:
    return op._schema


def is_composite(op: Any) -> bool:
    """Whether `op` is written in terms of other operators, and may return what they return."""
    return torch._C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(
        torch.DispatchKey.CompositeImplicitAutograd
    )


def has_batching_rule(op: Any) -> bool:
    """Without one, `vmap` calls the kernel on each sample's slice."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return is_composite(op) or has_kernel(op.name(), "FuncTorchBatched")


def default_overload(custom_op: Any) -> Any:
    return custom_op._opoverload


def version_of(tensor: torch.Tensor) -> int:
    """How many in-place writes the tensor and its views have had; 0 where none are counted."""
    return 0 if tensor.is_inference() else tensor._version


def saved_by(grad_fn: Any) -> list[Any]:
    """What a compiled graph's autograd node holds, without running any unpack hook."""
    try:
        return [saved.data for saved in getattr(grad_fn, "_raw_saved_tensors", ())]
    except RuntimeError:  # Backward has run and freed them.
        return []


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def forward_hook_ids(module: torch.nn.Module) -> tuple[int, ...]:
    return (*module._forward_pre_hooks, *module._forward_hooks)


def remove_hooks(module: torch.nn.Module, packages: tuple[str, ...]) -> None:
    """Take off the hooks that these packages registered."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks, module._backward_hooks):
        for key, hook in list(hooks.items()):
            function = getattr(hook, "func", hook)
            if str(getattr(function, "__module__", "")).startswith(packages):
                del hooks[key]


def example_size(size: Any) -> int:
    """The value of a size for the example input. It adds no guard."""
    if not isinstance(size, torch.SymInt):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    # A data-dependent size has no example. Any large value is typical of it.
    env, expression = size.node.shape_env, size.node.expr
    known = env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val
    return int(expression.xreplace({s: known.get(s, 1021) for s in expression.free_symbols}))


def symbolic_size(size: Any, symbols: list[Node], arithmetic: Callable[..., Any]) -> Any:
    """`size` in terms of the nodes in `symbols`, or None if it is data-dependent or unusual."""
    if not isinstance(size, torch.SymInt):
        return size
    known = {node.meta["val"].node.expr: node for node in symbols}
    operators = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}

    def build(expression: Any) -> Any:
        if expression.is_Integer:
            return int(expression)
        if expression in known:
            return known[expression]
        op, terms = operators.get(type(expression).__name__), expression.args
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            op, terms = operator.mul, [expression.base] * int(expression.exp)
        operands = [build(term) for term in terms]
        if op is None or None in operands:
            return None
        return functools.reduce(functools.partial(arithmetic, op), operands)

    return None if size.node.hint is None else build(size.node.expr)


def version_probe(tensor: torch.Tensor) -> torch.Tensor:
    """From a dispatch mode: a tensor that shares the version counter, but holds no memory."""
    with torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.ADInplaceOrView, False):
        probe = tensor.detach()
    probe.data = tensor.new_empty(0)
    return probe


def set_lazy_bits(tensor: torch.Tensor, conj: bool, neg: bool) -> None:
    torch._C._set_conj(tensor, conj)
    torch._C._set_neg(tensor, neg)


def call_kernel(op: Any, device: torch.device, args: Any, kwargs: Any) -> Any:
    """Run the kernel itself, so that an active dispatch mode sees only the calls that it makes."""
    key = getattr(torch.DispatchKey, torch._C._dispatch_key_for_device(device.type))
    return op.redispatch(torch.DispatchKeySet(key), *args, **kwargs)


# Tracing


def cannot_trace(error: RuntimeError) -> bool:
    """Whether `error` says that a correct program needs real values, or cannot be batched."""
    fakes = _get("fake_tensors")
    kinds = (
        *(fakes.DataDependentOutputException, fakes.DynamicOutputShapeException),
        *(fakes.UnsupportedOperatorException, fakes.UnsupportedFakeTensorException),
        *(_get("GuardOnData"), NotImplementedError),
    )
    signs = r"vmap|[Bb]atching rule|[Ff]unctionaliz|fake impl|FakeTensor|tensor subclasses"
    return isinstance(error, kinds) or re.search(signs, str(error)) is not None


@contextlib.contextmanager
def without_fused_recurrence() -> Iterator[None]:
    """Have RNNs run as their matmuls. The public `flags` would reset other settings too."""
    were_enabled = torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(were_enabled[0])
        torch._C._set_cudnn_enabled(were_enabled[1])


def traced_node(tensor: torch.Tensor) -> Node | None:
    """The node that stands for `tensor` in the graph that `make_fx` is building."""
    mode = _get("get_proxy_mode")()
    slot = mode and _get("get_proxy_slot")(tensor, mode.tracer, None)
    return slot.proxy.node if slot else None


def functionalized_operand() -> torch.Tensor | None:
    """From a decomposition: the first operand as the user's code holds it, with its writes."""
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "__torch_dispatch__" and isinstance(
            frame.f_locals.get("self"), _get("FunctionalTensorMode")
        ):
            operand = next(iter(frame.f_locals["args"]), None)
            return operand if isinstance(operand, torch.Tensor) else None
        frame = frame.f_back
    return None


def in_aot_runtime() -> bool:
    """Whether the caller runs on behalf of a function that AOTAutograd compiled."""
    frame: Any = sys._getframe()
    while frame is not None and not frame.f_code.co_filename.endswith("runtime_wrappers.py"):
        frame = frame.f_back
    return frame is not None


def user_output_indices(graph: torch.fx.Graph) -> list[int | None]:
    """For each output of AOTAutograd's graph, its index among the traced graph's outputs."""
    descriptions = graph.output_node().meta.get("desc") or ()
    return [d.idx if isinstance(d, _get("PlainAOTOutput")) else None for d in descriptions]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _translator() -> Any:
    try:
        return _get("InstructionTranslator").current_tx()
    except AttributeError:  # Dynamo has not run on this thread.
        return None


def compiling_code() -> CodeType | None:
    """The code object that Dynamo is compiling on this thread."""
    translator = _translator()
    return translator and translator.f_code


def compiling_backend() -> Any:
    """The backend that Dynamo is compiling for on this thread, or None."""
    translator = _translator()
    backend = translator and translator.output.compiler_fn
    while True:
        holder = getattr(backend, "__self__", backend)  # DDP's wrapper is a bound method.
        names = ("backend_compile_fn", "_torchdynamo_orig_backend", "compiler_fn")
        inner = next((vars(holder)[n] for n in names if n in getattr(holder, "__dict__", ())), None)
        if inner is None:
            return backend
        backend = inner


def graph_break(explanation: str) -> None:
    """From a fake kernel: make Dynamo run the operator outside its graph."""
    _get("unimplemented")(gb_type="fxpasses", context="", explanation=explanation, hints=[])


def uncompiled(model: Any) -> Any:
    """`model` without the `torch.compile` that may already wrap it."""
    model = getattr(model, "_orig_mod", model)
    return model._call_impl if getattr(model, "_compiled_call_impl", None) else model


def passing_through_dynamo(error: FxPassesError) -> FxPassesError:
    """An equal error that Dynamo does not wrap in `BackendCompilerFailed`."""
    if isinstance(error, _get("ShortenTraceback")):
        return error
    kind: Any = type(error)
    return _unwrapped(kind)(*error.args).with_traceback(error.__traceback__)


@functools.cache
def _unwrapped(kind: type[FxPassesError]) -> type[FxPassesError]:
    namespace = {
        "__module__": kind.__module__,
        "__init__": Exception.__init__,
        "__reduce__": lambda self: (kind, self.args),
        "first_useful_frame": None,
    }
    return type(kind.__name__, (kind, _get("ShortenTraceback")), namespace)


@contextlib.contextmanager
def scratch_dynamo(compiled_codes: list[CodeType]) -> Iterator[dict[str, Any]]:
    """Compile without changing what later compiles do. Yields arguments for `torch.compile`.

    The caller adds to `compiled_codes` each code object that had no cache entry of its own.
    """
    pgo, config = _get("pgo"), _get("dynamo_config")
    seen_shapes, pgo._CODE_STATE = pgo._CODE_STATE, None
    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    try:
        with config.patch(recompile_limit=config.accumulated_recompile_limit):
            yield {"isolate_recompiles": True} if can_isolate else {}
    finally:
        pgo._CODE_STATE = seen_shapes
        for code in compiled_codes:
            _get("reset_code")(code)


# Graphs


def copy_graph_module(graph_module: GraphModule) -> GraphModule:
    """A copy with graphs of its own, nested ones too, that shares weights and other modules."""
    graph = torch.fx.Graph()
    copies: dict[Node, Node] = {}
    for node in graph_module.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        # A graph renames nodes that shadow builtins, but an export signature has the old names.
        copies[node].name = node.name
        if hasattr(node, "_dynamo_source"):
            vars(copies[node])["_dynamo_source"] = node._dynamo_source
    graph._codegen = graph_module.graph._codegen
    # Generating a large graph's Python is slow, and a lazy module does so only if it is run.
    is_lazy = isinstance(graph_module, _get("LazyGraphModule"))
    kind = _get("LazyGraphModule") if is_lazy else GraphModule
    result = kind(torch.nn.Module(), torch.fx.Graph(), type(graph_module).__name__)
    for name, value in vars(graph_module).items():
        if name not in ("_graph", "_code", "forward") and not name.startswith("_lineno"):
            vars(result)[name] = value.copy() if isinstance(value, dict | set | list) else value
    for name, child in graph_module.named_children():
        if isinstance(child, GraphModule):
            setattr(result, name, copy_graph_module(child))
    result.graph = graph
    return result


def attribute(graph_module: GraphModule, target: Any) -> Any:
    return operator.attrgetter(target)(graph_module)


def replace_graph(program: torch.export.ExportedProgram, graph_module: GraphModule) -> Any:
    """A program like `program`, with `graph_module`, whose inputs and outputs may be renamed."""
    result = PassResult(graph_module, True)
    # The pass manager inside recompiles the module it is given, so it gets one of ours.
    shell = program._update(copy_graph_module(program.graph_module), program.graph_signature)
    return shell._transform_do_not_use(lambda _: result)


# Inductor


def has_memory_budget(joint: GraphModule) -> bool:
    def is_set(meta: dict[str, Any]) -> bool:
        return any("memory_budget" in str(key) for key in (*meta, *meta.get("custom", ())))

    budget = _get("functorch_config").activation_memory_budget
    return budget != 1 or any(is_set(node.meta) for node in joint.graph.nodes)


def on_this_rank_alone() -> contextlib.AbstractContextManager[Any]:
    """The partitioner can be set to agree with the other ranks, which may want no report."""
    return _get("functorch_config").patch(_sync_decision_cross_ranks=False)


def post_grad_passes() -> list[Callable[[torch.fx.Graph], object]]:
    """The user's own passes that Inductor's code generator would run."""
    config = _get("inductor_config")
    given = (config.post_grad_custom_pre_pass, config.post_grad_custom_post_pass)
    return [item for item in _get("pytree").tree_leaves(given) if item is not None]


def prepare_for_partition(joint: GraphModule) -> None:
    """The partitioner's own first steps, so that a choice made now is about the same graph."""
    joint.graph.eliminate_dead_code()
    if _get("functorch_config").cse:
        joint.graph = _get("cse")(joint.graph)
    _get("cleanup_recompute_tags")(joint, is_default_partition=False)


def keep_output_strides(forward: GraphModule, indices: list[int]) -> None:
    """Inductor may lay out a saved tensor as it likes, unless it takes it for a user's output."""
    meta = forward.graph.output_node().meta
    meta["user_visible_output_idxs"] = sorted({*meta.get("user_visible_output_idxs", ()), *indices})


def can_force_strides(lengths: Iterable[Any]) -> bool:
    """Before torch 2.13, Inductor fails to sort the strides to force if they are symbolic."""
    return TORCH >= (2, 13) or all(isinstance(length, int) for length in lengths)


def revise_output_strides(graph_module: GraphModule, index: int, value: torch.Tensor) -> None:
    """Torch 2.16 notes an inference graph's output strides before the passes, and keeps them."""
    noted = graph_module.graph.output_node().meta.get("original_output_strides")
    if noted is not None:
        noted[index] = value.stride()


def as_partitioner(function: Callable[..., Any], key: str | None) -> Any:
    return _partitioner_type()(function, key)


@functools.cache
def _partitioner_type() -> type:
    class Partitioner(_get("CustomPartitionerFn")):  # type: ignore[misc]
        def __init__(self, function: Callable[..., Any], key: str | None) -> None:
            self.function, self.key = function, key

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return self.function(*args, **kwargs)

        def uuid(self) -> str | None:
            return self.key

        def __deepcopy__(self, memo: object) -> "Partitioner":
            # Inductor deep-copies its config, and `function` holds live graphs.
            return self

        def __reduce__(self) -> tuple[Any, ...]:
            # Inductor pickles its config to make cache keys.
            return str, (self.key,)

    return Partitioner


def as_output_code(graph_module: GraphModule) -> Any:
    """What Inductor's code generator would return, but running the graph's own operators."""
    return _eager_code_type()(graph_module)


@functools.cache
def _eager_code_type() -> type:
    class EagerCode(_get("OutputCode")):  # type: ignore[misc]
        def __init__(self, graph_module: GraphModule) -> None:
            # Taking the inputs as a list lets the graph free each one after its last use.
            graph_module.graph.set_codegen(torch.fx.graph._BoxedCodeGen())
            graph_module.recompile()
            self.graph_module, self._boxed_call = graph_module, True

        def __call__(self, inputs: list[Any]) -> Any:
            return self.graph_module.forward(inputs)

    return EagerCode
