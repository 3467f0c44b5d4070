"""Where in the user's program a node came from."""

import inspect
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from traceback import FrameSummary
from types import FrameType
from typing import Any

import torch
from torch.fx import Node

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_PACKAGE = str(Path(__file__).parents[1] / "_").removesuffix("_")
_TORCH = str(Path(torch.__file__).parent / "_").removesuffix("_")
_STANDARD_LIBRARY = Path(inspect.__file__).parent


def _is_users(filename: str) -> bool:
    generated = filename.startswith(("<eval_with_key>", "<frozen", "<aot", "<runtime"))
    library = filename.startswith((_TORCH, _PACKAGE)) or Path(filename).parent == _STANDARD_LIBRARY
    return not (generated or library)


def _format(filename: str, line: object) -> str:
    return f"{Path(filename).name}:{line}"


def _innermost_module(node: Node) -> tuple[str, Any] | None:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    return next(reversed(stack.values())) if stack else None


def source_of(node: Node) -> str:
    """The user's `file.py:12`, else the line of the module's `forward`, else nothing."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    for filename, line in reversed(frames):
        if _is_users(filename):
            return _format(filename, line)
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
    frames = [frame for frame in stack if _is_users(frame.filename)] or stack
    return _format(frames[-1].filename, frames[-1].lineno) if frames else None


def running_source(inside: str | None = None) -> str:
    """The user's innermost line that is running now.

    With `inside`, only a line that a function of that name has called counts.
    """
    frame: FrameType | None = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != inside:
        if _is_users(frame.f_code.co_filename):
            return _format(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return ""
