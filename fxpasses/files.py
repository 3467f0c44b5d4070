"""Writing files so that a failure leaves the old one whole."""

import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from .errors import FxPassesError


def check_writable(path: str | os.PathLike[str]) -> None:
    """Fail before long work whose result could not be written."""
    target = Path(path).resolve()
    if target.is_dir():
        raise FxPassesError(f"{path}: cannot write: it is a folder")
    if not target.parent.is_dir():
        raise FxPassesError(f"{path}: cannot write: there is no folder {target.parent}")
    is_stream = target.exists() and not target.is_file()
    if not (is_stream or os.access(target.parent, os.W_OK)):
        raise FxPassesError(f"{path}: cannot write: its folder is read-only")


def write_atomically(path: str | os.PathLike[str], write: Callable[[BinaryIO], object]) -> None:
    target = Path(path).resolve()
    draft = target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        if Path(path).exists() and not (Path(path).is_file() or Path(path).is_dir()):
            # A pipe or a device, such as /dev/null, must not be replaced by a file.
            with Path(path).open("wb") as stream:
                write(stream)
            return
        try:
            with draft.open("xb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            if target.is_file():
                draft.chmod(target.stat().st_mode)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise FxPassesError(f"{path}: cannot write: {error.strerror or error}") from error
