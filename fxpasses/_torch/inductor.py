"""What Inductor is told about a graph, and a stand-in for its code generator."""

import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from . import sizes
from .symbols import TORCH, load


def setting(given: Mapping[str, Any], name: str) -> Any:
    return given.get(name, operator.attrgetter(name)(load("inductor_config")))


def post_grad_passes() -> list[Callable[[torch.fx.Graph], object]]:
    """The user's own passes that Inductor's code generator would run."""
    config = load("inductor_config")
    given = (config.post_grad_custom_pre_pass, config.post_grad_custom_post_pass)
    return [item for item in load("pytree").tree_leaves(given) if item is not None]


def keep_output_strides(forward: GraphModule, indices: list[int]) -> None:
    """Inductor may lay out a saved tensor as it likes, unless it takes it for a user's output."""
    meta = forward.graph.output_node().meta
    meta["user_visible_output_idxs"] = sorted({*meta.get("user_visible_output_idxs", ()), *indices})


ROUNDED = "low_precision_pointwise_barrier"


def keep_rounding(nodes: Iterable[torch.fx.Node]) -> None:
    """Have these round their half-precision operands and results, even inside a kernel."""
    for node in nodes:
        node.meta[ROUNDED] = True


def can_force_strides(lengths: Iterable[Any]) -> bool:
    """Before torch 2.13, Inductor fails to sort the strides to force if they are symbolic."""
    return TORCH >= (2, 13) or all(isinstance(length, int) for length in lengths)


def revise_output_strides(graph_module: GraphModule, index: int, value: torch.Tensor) -> None:
    """Torch 2.16 notes an inference graph's output strides before the passes, and keeps them."""
    noted = graph_module.graph.output_node().meta.get("original_output_strides")
    if noted is not None:
        noted[index] = value.stride()


class Code(NamedTuple):
    run: Callable[..., object]
    # Each of these takes the integers that the code is to run with.
    accepts: Callable[[tuple[int, ...]], bool]
    nbytes: Callable[[tuple[int, ...]], int]


def compile_writing(
    function: Callable[..., object],
    values: Sequence[int],
    examples: Callable[[Sequence[Any]], Sequence[torch.Tensor]],
    prepare: Callable[[torch.fx.Graph], object],
    measure: Callable[[Any, Sequence[Any]], Callable[[], int]],
) -> Code:
    """Code for a function of integers and then tensors, whose only results are its writes.

    The integers may change from call to call, and `examples` makes the tensors for them. `prepare`
    gets the traced graph, and `measure` the code with its example inputs.
    """
    env = ShapeEnv(duck_shape=False)
    mode = load("FakeTensorMode")(shape_env=env)
    with load("unset_fake")():
        vectors = (torch.empty(value, device="meta") for value in values)
        # As inputs of their own, the integers are checked against what cached code has assumed.
        symbols = [mode.from_tensor(vector, static_shapes=False).size(0) for vector in vectors]
    terms = list(map(sizes.expression, symbols))
    with (
        load("compile_lock"),
        load("tracing_in")(load("TracingContext")(mode)),
        load("inductor_globals").set_fake_mode(mode),
        load("unset_fake")(),
        sizes.assuming({}),
        # Tensor cores want each row of a matrix aligned, whatever the number of classes.
        load("inductor_config").patch(comprehensive_padding=True),
        summing_any_length(),
    ):
        with mode:
            inputs = [*symbols, *examples(symbols)]
        rules = load("inductor_decompositions")()
        graph_module = make_fx(lambda given: function(*given), rules, tracing_mode="symbolic")(
            inputs
        )
        graph_module.shape_env = None  # It would keep the code out of the cache.
        graph_module.graph.set_codegen(torch.fx.graph.CodeGen())
        graph_module.recompile()
        options = {"is_inference": True, "cudagraphs": load("BoxedBool")(False)}
        prepare(graph_module.graph)
        with generating(graph_module):
            compiled = load("compile_fx_inner")(graph_module, inputs, **options)
        peak = measure(compiled, inputs)
    guards = env.produce_guards_expression(symbols, ignore_static=False) or "True"

    def nbytes(given: tuple[int, ...]) -> int:
        with sizes.assuming(dict(zip(terms, given, strict=True))):
            return peak()

    accepts = functools.partial(env.evaluate_guards_expression, guards)
    return Code(lambda *args: compiled(list(args)), *map(functools.lru_cache, (accepts, nbytes)))  # type: ignore[arg-type]


def chosen_output_strides() -> list[Sequence[Any] | None]:
    """Those of the forward graph that has just been compiled. Backward is compiled for them."""
    return list(load("TracingContext").get().output_strides or ())


def donate_no_buffers() -> None:
    """Keep the backward that is being compiled from writing over what forward saved."""
    # The config would leave None here, which AOTAutograd takes for a list that is not empty.
    (load("TracingContext").get().fw_metadata.bw_donated_idxs or []).clear()


@contextlib.contextmanager
def generating(half: GraphModule, *, is_backward: bool = False) -> Iterator[None]:
    """Inductor's cache key leaves out which nodes round, and what a backward may overwrite.

    So under `retain_graph` it would serve code that does, and the second gradients would be wrong.
    """
    donated = load("TracingContext").get().fw_metadata.bw_donated_idxs if is_backward else None
    modules = (module for module in half.modules() if isinstance(module, GraphModule))
    rounded = [n.name for module in modules for n in module.graph.nodes if ROUNDED in n.meta]
    config: Any = torch.compiler.config
    with contextlib.ExitStack() as stack:
        tag = f"{config.cache_key_tag} {donated or []} {rounded}"
        stack.enter_context(config.patch(cache_key_tag=tag))
        if rounded and TORCH < (2, 13):  # Its C++ takes a cast there and back for no cast.
            stack.enter_context(mock.patch.object(load("CppKernel"), "cache_dtype_convert"))
        yield


@contextlib.contextmanager
def summing_any_length() -> Iterator[None]:
    """Inductor picks some reductions only past a length, and guards on that. This always does."""
    kernel = load("CppKernel")
    usual = kernel.need_use_acc_helper

    def cascades(self: Any, kind: str, dtype: torch.dtype, *others: Any) -> bool:
        lengths = self.call_ranges[self.reduction_depth :]
        varies = any(getattr(length, "free_symbols", None) for length in lengths)
        is_sum = kind == "sum" and dtype == torch.float32
        return (varies and is_sum) or usual(self, kind, dtype, *others)

    with (
        mock.patch.object(kernel, "need_use_acc_helper", cascades),
        load("inductor_config").patch({"triton.mix_order_reduction_non_strict_mode": True}),
    ):
        yield


def resumable() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """While a half is being compiled: a way to compile other variants of it, now or in a step."""
    context = copy.copy(load("TracingContext").get())
    context.output_strides = None  # Only the first variant tells AOTAutograd of its strides.
    config, compile_context = load("inductor_config"), load("CompileContext").try_get()
    settings, assumed = config.get_config_copy(), sizes.resumable()

    @contextlib.contextmanager
    def resumed() -> Iterator[None]:
        now = config.get_config_copy()  # Setting a deprecated entry warns, even to the same value.
        with (
            load("compile_lock"),
            load("tracing_in")(context),
            load("compiling_in")(compile_context),
            load("inductor_globals").set_fake_mode(context.fake_mode),
            load("without_autocast")(),
            assumed(),
            config.patch({name: value for name, value in settings.items() if now[name] != value}),
        ):
            yield

    return resumed


def as_output_code(graph_module: GraphModule) -> Any:
    """What Inductor's code generator would return, but running the graph's own operators."""
    iota = torch.ops.prims.iota.default
    # The code generator's own first step. Kernels do not always return the traced strides.
    for module in graph_module.modules():
        if isinstance(module, GraphModule):
            load("view_to_reshape")(module)
            # Inductor counts in unsigned types, as for `torch.eye`, in which no eager kernel can.
            for node in module.graph.find_nodes(op="call_function", target=iota):
                if node.kwargs["dtype"] in (torch.uint16, torch.uint32, torch.uint64):
                    node.update_kwarg("dtype", torch.int64)
            module.recompile()
    # Taking the inputs as a list lets the graph free each one after its last use.
    graph_module.graph.set_codegen(torch.fx.graph._BoxedCodeGen())
    graph_module.recompile()
    return boxed(lambda inputs: graph_module.forward(inputs))


def boxed(function: Callable[[list[Any]], Any]) -> Any:
    """A function of a list of inputs, as AOTAutograd takes compiled code."""
    return boxed_type()(function)


@functools.cache
def boxed_type() -> type:
    class Boxed(load("OutputCode")):  # type: ignore[misc]
        def __init__(self, function: Callable[[list[Any]], Any]) -> None:
            self.function, self._boxed_call = function, True

        def __call__(self, inputs: list[Any]) -> Any:
            return self.function(inputs)

    return Boxed
