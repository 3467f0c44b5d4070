"""Where in its loops the user's code stands, while it runs or while a part of it compiles."""

import dis
import functools
import inspect
import traceback
from types import CodeType, FrameType

from .describe import is_users


def is_running_a_loop() -> bool:
    """Whether the user's innermost line that is running now stands in one."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    frame = next((frame for frame in frames if is_users(frame.f_code.co_filename)), None)
    return frame is not None and _is_in_a_loop(frame)


def is_inside_a_modules_loop() -> bool:
    """Whether a loop in a module's `forward` has led here, as one over its layers does."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    methods = (
        n for n in frames if (n.f_code.co_name, *n.f_code.co_varnames[:1]) == ("forward", "self")
    )
    return any(map(_is_in_a_loop, methods))


def _is_in_a_loop(frame: FrameType) -> bool:
    return any(frame.f_lasti in loop for loop in _loops_of(frame.f_code))


@functools.lru_cache(maxsize=256)
def _loops_of(code: CodeType) -> list[range]:
    jumps = (
        step for step in dis.get_instructions(code) if step.opcode in dis.hasjrel + dis.hasjabs
    )
    return [range(jump.argval, jump.offset) for jump in jumps]
