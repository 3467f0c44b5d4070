"""A line on the terminal that shows that long work is going on."""

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Iterator

SECONDS_BETWEEN_UPDATES = 0.5


@contextlib.contextmanager
def progress(task: str) -> Iterator[None]:
    """Show `task` and its time so far, and wipe the line afterwards. A pipe gets nothing."""
    stream, start, done = sys.stderr, time.monotonic(), threading.Event()
    if not stream.isatty():
        yield
        return

    def show() -> None:
        room, line = shutil.get_terminal_size().columns - 1, ""
        while not line or not done.wait(SECONDS_BETWEEN_UPDATES):
            line = f"[{time.monotonic() - start:3.0f} s] {task}"[:room]
            print(f"\r{line}", end="", file=stream, flush=True)
        print(f"\r{' ' * len(line)}\r", end="", file=stream, flush=True)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
