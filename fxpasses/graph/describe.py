"""A graph for people to read: the user's line and module of each node, and a listing."""

import functools
import inspect
import itertools
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from enum import Enum
from pathlib import Path
from traceback import FrameSummary
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .meta import KEEP_STRIDES, NO_REUSE
from .values import value_of

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_PACKAGE = str(Path(__file__).parents[1] / "_").removesuffix("_")
_TORCH = str(Path(torch.__file__).parent / "_").removesuffix("_")
_STANDARD_LIBRARY = Path(inspect.__file__).parent


@functools.lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    generated = filename.startswith(("<eval_with_key>", "<frozen", "<aot", "<runtime"))
    library = filename.startswith((_TORCH, _PACKAGE)) or Path(filename).parent == _STANDARD_LIBRARY
    return not (generated or library)


@functools.lru_cache(maxsize=4096)
def _format(filename: str, line: object) -> str:
    return f"{Path(filename).name}:{line}"


def _innermost_module(node: Node) -> tuple[str, Any] | None:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    return next(reversed(stack.values())) if stack else None


def source_of(node: Node) -> str:
    """The user's `file.py:12`, else the line of the module's `forward`, else nothing."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    if users := [frame for frame in frames if is_users(frame[0])]:
        return _format(*users[-1])
    _, kind = _innermost_module(node) or ("", None)
    if isinstance(kind, str):  # Exported programs hold the class's name.
        module, _, name = kind.rpartition(".")
        kind = getattr(sys.modules.get(module), name, None)
    code = getattr(getattr(kind, "forward", None), "__code__", None)
    if code is not None:
        return _format(code.co_filename, code.co_firstlineno)
    return _format(*frames[-1]) if frames else ""


def module_of(node: Node) -> str:
    """The module's dotted path, as `named_modules` spells it."""
    path, _ = _innermost_module(node) or ("", None)
    path = re.sub(r"^(getattr\()*[LG]\['[^']*'\]", "", path)
    path = re.sub(r"\._modules|\._orig_mod|\.__closure__\[\d+\]\.cell_contents", "", path)
    return ".".join(re.findall(r"[^\s.,'\[\]()]+", path))


def running_at(stack: Sequence[FrameSummary]) -> str | None:
    """The user's innermost line in a stack."""
    frames = [frame for frame in stack if is_users(frame.filename)] or stack
    return _format(frames[-1].filename, frames[-1].lineno) if frames else None


def running_source(inside: str | None = None) -> str:
    """The user's innermost line that is running now.

    With `inside`, only a line that a function of that name has called counts.
    """
    frames = traceback.walk_stack(inspect.currentframe())
    within = itertools.takewhile(lambda each: each[0].f_code.co_name != inside, frames)
    places = ((frame.f_code.co_filename, line) for frame, line in within)
    return next((_format(*place) for place in places if is_users(place[0])), "")


def listing(graph_module: GraphModule, hide: Callable[[Node], bool] = lambda _: False) -> str:
    """A hidden node is left out, and its users read its first argument."""

    def shown(node: Node) -> Any:
        return node.args[0] if hide(node) else node

    lines = []
    for path, module in graph_module.named_modules():
        if isinstance(module, GraphModule):
            lines += [f"# {path}"] if path else []
            lines += [_line(n, shown) + _tags(n) for n in module.graph.nodes if not hide(n)]
    return "\n".join(lines)


def operation_name(node: Node) -> str:
    if hasattr(node.target, "overloadpacket"):
        return str(node.target).removeprefix("aten.").removesuffix(".default")
    return str(getattr(node.target, "__name__", node.target))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _tags(node: Node) -> str:
    """Some passes change nothing but these instructions to the partitioner and to Inductor."""
    tags = [policy.name.lower()] if isinstance(policy := node.meta.get("recompute"), Enum) else []
    tags += ["keep_strides"] if KEEP_STRIDES in node.meta else []
    tags += ["no_reuse"] if NO_REUSE in node.meta else []
    return f"  # {', '.join(tags)}" if tags else ""


def _line(node: Node, shown: Callable[[Node], Any]) -> str:
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), shown)
    if node.op == "output":
        return f"return {args[0]}"
    value = value_of(node)
    head = node.name
    if isinstance(value, torch.Tensor) and not value.is_nested:
        head += f": {dtype_name(value.dtype)}{list(value.shape)}"
    if node.op == "placeholder":
        return f"input {head}"
    if node.op == "get_attr":
        return f"{head} = self.{node.target}"
    given = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    return f"{head} = {operation_name(node)}({', '.join(given)})"
