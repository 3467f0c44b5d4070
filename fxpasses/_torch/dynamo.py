"""What Dynamo is compiling, and how errors and graph breaks reach it."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import torch

from ..errors import FxPassesError
from .symbols import load


def _translator() -> Any:
    try:
        return load("InstructionTranslator").current_tx()
    except AttributeError:  # Dynamo has not run on this thread.
        return None


def compiling_code() -> CodeType | None:
    """The code object that Dynamo is compiling on this thread."""
    translator = _translator()
    return translator and translator.f_code


def compiling_backend() -> Any:
    """The backend that Dynamo is compiling for on this thread, or None."""
    translator = _translator()
    return _wrapped_in(translator and translator.output.compiler_fn)[-1]


def _wrapped_in(backend: Any) -> list[Any]:
    """Dynamo's wrappers from the outside in, and then the backend itself."""
    holder = getattr(backend, "__self__", backend)  # DDP's wrapper is a bound method.
    names = ("backend_compile_fn", "_torchdynamo_orig_backend", "compiler_fn")
    inner = next((vars(holder)[n] for n in names if n in getattr(holder, "__dict__", ())), None)
    return [backend] if inner is None else [backend, *_wrapped_in(inner)]


@functools.cache
def ask_backends_for_call_contexts() -> None:
    """Run each compiled call inside its backend's `fxpasses_call_context(options)`, if it has one.

    Dynamo's own `backend_ctx_ctor` is out of a backend's reach, and could not leave a dispatch
    mode. What `torch.compile` returns for any other backend stays as it is.
    """
    compile_function = load("OptimizeContext").__call__

    def compile_in_context(dynamo: Any, function: Any) -> Any:
        compiled = compile_function(dynamo, function)
        *_, wrapper, backend = None, *_wrapped_in(dynamo.callback)
        ask = getattr(type(backend), "fxpasses_call_context", None)
        context = ask and ask(backend, getattr(wrapper, "kwargs", {}).get("options"))
        if context is None or not inspect.isfunction(compiled):  # A module's `forward` comes later.
            return compiled

        retry = functools.cache(_retry_skipped_frames)

        def in_context(*args: Any, **kwargs: Any) -> Any:
            retry()
            with context():
                return compiled(*args, **kwargs)

        run = torch.compiler.disable(in_context)
        vars(run).clear()  # Dynamo is to take it for `compiled`, and not for disabled code.
        functools.update_wrapper(run, compiled)
        run._torchdynamo_wrapper_id = id(run)
        return run

    load("OptimizeContext").__call__ = compile_in_context


def _retry_skipped_frames() -> None:
    """Dynamo never again traces a function that it gave up on, as on a loop over checkpoints.

    A budget replaces those checkpoints, and needs the whole loop in one graph.
    """
    default = load("FrameAction").DEFAULT
    for code in (reference() for reference in list(load("traced_codes").seen)):
        if code is not None:
            load("set_frame_strategy")(code, load("FrameExecStrategy")(default, default))


def recompiling_freely() -> contextlib.AbstractContextManager[None]:
    """Leave only Dynamo's last resort, the limit of all compiles of one function."""
    config = load("dynamo_config")
    limit = max(config.recompile_limit, config.accumulated_recompile_limit)
    return config.patch(recompile_limit=limit)


def up_to_first_break(code: CodeType, *, may_compile: bool) -> None:
    """For the next call of a compiled function: all that its first graph leaves out runs eagerly.

    Without `may_compile`, so does a call that no earlier graph serves.
    """
    actions = load("FrameAction")
    own = actions.DEFAULT if may_compile else actions.RUN_ONLY
    load("set_frame_strategy")(code, load("FrameExecStrategy")(own, actions.SKIP))


def graph_break(explanation: str) -> None:
    """From a fake kernel: make Dynamo run the operator outside its graph."""
    load("unimplemented")(gb_type="fxpasses", context="", explanation=explanation, hints=[])


@contextlib.contextmanager
def with_own_errors() -> Iterator[None]:
    """Raise each `FxPassesError` in a form that Dynamo does not wrap in `BackendCompilerFailed`."""
    try:
        yield
    except FxPassesError as error:
        if isinstance(error, load("ShortenTraceback")):
            raise
        kind: Any = type(error)
        raise _unwrapped(kind)(*error.args).with_traceback(error.__traceback__) from error.__cause__


def graph_break_stack(graph_module: torch.fx.GraphModule) -> list[Any] | None:
    """The user's frames at the break that ends the graph. None if none does."""
    reason: Any = getattr(graph_module, "compile_subgraph_reason", None)
    return list(reason.user_stack) if getattr(reason, "graph_break", False) else None


def is_ddp_bucket() -> bool:
    context = load("TracingContext").try_get()
    return context is not None and context.fakify_first_call


def is_weight(node: torch.fx.Node) -> bool:
    """Whether this is an input that Dynamo took from a module's parameters or buffers."""
    return bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def differentiates(node: torch.fx.Node) -> bool:
    """Whether the call runs a backward through earlier steps of the graph."""
    return getattr(node.target, "__name__", node.target) in ("grad", "_autograd_grad", "backward")


def is_bookkeeping(node: torch.fx.Node) -> bool:
    """Whether this call without tensors is known to change no setting."""
    names = "_log_api_usage_once", "_assert_scalar.default", "_assert_scalar", "_check", "_assert"
    return getattr(node.target, "__name__", "") in names


def checkpoint_policy(body: torch.fx.GraphModule) -> Any:
    return body.meta.get("_checkpoint_context_fn")


def keywords_of(node: torch.fx.Node) -> Mapping[str, Any]:
    """With a Triton kernel's constants, which Dynamo files under a new number for each call."""
    if (index := node.kwargs.get("constant_args_idx")) is None:
        return node.kwargs
    return {**node.kwargs, "constant_args_idx": load("triton_side_table").get_constant_args(index)}


def example_tensor(shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A fake tensor that can stand among a backend's example inputs."""
    with load("TracingContext").get().fake_mode:
        return torch.empty(shape, dtype=dtype, device=device)


@contextlib.contextmanager
def compiling_part(
    twins: Sequence[Sequence[str]], floats: Sequence[Sequence[str]]
) -> Iterator[None]:
    """For one of several graphs that are cut from the one Dynamo is compiling.

    `floats` names the symbolic floats of each graph, and `twins` those of this one and its equals.
    """
    # A backward is compiled later, and reads from its context which buffers it may overwrite.
    context = copy.copy(load("TracingContext").get())
    # AOTAutograd makes a constant of each float that it does not meet, unless that is one already.
    constants = load("TensorifyState").force_specializations
    others = {name for names in floats for name in names} - {*twins[0], *constants}
    constants |= others
    try:
        with load("tracing_in")(context):
            yield
    finally:
        constants -= others
        for names in zip(*twins, strict=True):
            constants.update(names if names[0] in constants else ())


@functools.cache
def _unwrapped(kind: type[FxPassesError]) -> type[FxPassesError]:
    namespace = {
        "__module__": kind.__module__,
        "__init__": Exception.__init__,
        "__reduce__": lambda self: (kind, self.args),
        "first_useful_frame": None,
    }
    return type(kind.__name__, (kind, load("ShortenTraceback")), namespace)


@contextlib.contextmanager
def scratch_dynamo(compiled_codes: list[CodeType]) -> Iterator[dict[str, Any]]:
    """Compile without changing what later compiles do. Yields arguments for `torch.compile`.

    The caller adds to `compiled_codes` each code object that had no cache entry of its own.
    """
    pgo = load("pgo")
    seen_shapes, pgo._CODE_STATE = pgo._CODE_STATE, None
    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    try:
        with recompiling_freely():
            yield {"isolate_recompiles": True} if can_isolate else {}
    finally:
        pgo._CODE_STATE = seen_shapes
        for code in compiled_codes:
            load("reset_code")(code)


def chooses_attention_kernels(node: torch.fx.Node) -> bool:
    """Whether the call stands for entering or leaving `sdpa_kernel`."""
    return getattr(node.target, "__name__", "") == "_sdpa_kernel"


def starts_forward_ad(node: torch.fx.Node) -> bool:
    return "enter_dual_level" in getattr(node.target, "__name__", "")


def skip_frame(reason: str) -> None:
    """From a backend: have Dynamo run the function eagerly from now on."""
    raise load("SkipFrame")(reason)
