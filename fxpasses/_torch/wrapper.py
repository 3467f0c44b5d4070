"""The Python with which Inductor calls its kernels, in a form that runs on fake tensors."""

import ast
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .inductor import boxed_type
from .symbols import load, missing


class _Kernel:
    """Generated kernels write to memory that the wrapper has allocated, so they can be left out."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        pass

    run = __call__


def without_kernels(code: Any, fake_mode: Any) -> Callable[[list[Any]], Any] | None:
    """None for a graph that runs its own operators, and for a wrapper in C++."""
    is_graph = inspect.isfunction(code) or isinstance(code, boxed_type())
    if is_graph or load("inductor_config").cpp_wrapper:
        return None
    source = _required(vars(code), "source_code")
    names: dict[str, Any] = {"__name__": "fxpasses_dry_run"}
    module = ast.parse(source)
    statements, module.body = module.body, []
    for statement in statements:
        read = (node.id for node in ast.walk(statement) if isinstance(node, ast.Name))
        if "async_compile" not in read:
            module.body.append(statement)
        elif isinstance(statement, ast.Assign):
            names |= {ast.unparse(target): _Kernel() for target in statement.targets}
    exec(compile(module, "<wrapper>", "exec"), names)
    constants = (_required(vars(code), "constants") or {}).items()
    names |= {name: fake_mode.from_tensor(value, static_shapes=True) for name, value in constants}
    for name in list(names):
        if name.startswith("assert_") or name == "get_raw_stream":
            names[name] = _Kernel()
        elif name.startswith("empty_strided_") and name != "empty_strided_p2p":
            names[name] = functools.partial(_allocate, name.split("_")[2])
    names["reinterpret_tensor"], names["copy_if_misaligned"] = _reinterpret, lambda tensor: tensor
    for name, value in names.items():  # One that is left would run on fake tensors' memory.
        if getattr(value, "__module__", None) == "torch._C._dynamo.guards":
            raise missing(f"generated code without the helper `{name}`")
    return _required(names, "call")


def _required(names: Mapping[str, Any], name: str) -> Any:
    if name not in names:
        raise missing(f"`{name}` in the code that Inductor generates")
    return names[name]


def _allocate(device: str, size: Sequence[Any], stride: Sequence[Any], dtype: Any) -> torch.Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device=device)


def _reinterpret(tensor: torch.Tensor, size: Any, stride: Any, offset: Any = 0) -> torch.Tensor:
    return tensor.as_strided(size, stride, tensor.storage_offset() + offset)


@contextlib.contextmanager
def without_guards(fake_mode: Any) -> Iterator[None]:
    """Nothing that runs here adds a guard, or binds a symbol of the graph."""
    env = fake_mode.shape_env
    with contextlib.ExitStack() as stack:
        for context in (env.suppress_guards(), env.ignore_fresh_unbacked_symbols()) if env else ():
            stack.enter_context(context)
        with torch.no_grad(), fake_mode, load("enable_python_dispatcher")():
            yield
