"""Reading and writing `.pt2` files, with errors that say what a wrong file is."""

import contextlib
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.export import ExportedProgram
from torch.export.pt2_archive.constants import ARCHIVE_VERSION_VALUE

from .. import _torch
from ..errors import FxPassesError
from ..files import write_atomically

HOW_TO_EXPORT = "make one with torch.export.save(torch.export.export(model, args), path)"
PROGRAM = "models/model.json"
LONGEST_CAUSE = 300

# What a file is, by how it starts.
SIGNATURES = {
    rb"\x80[\x02-\x05]": "a pickle, such as an old state_dict",
    rb"(?s).{8}\{\"": "a safetensors file, which has weights alone",
    rb"version https://git-lfs": "a Git LFS pointer",
}
# What a zip archive is, by an entry that it has.
ENTRIES = {
    "constants.pkl": "a TorchScript file",
    "data.pkl": "a state_dict or other object from torch.save",
}


def load(path: str, *, whole: bool = False) -> tuple[ExportedProgram, dict[str, Any]]:
    """The program and its extra files. `whole` refuses an archive that `save` would cut down."""
    try:
        with Path(path).open("rb") as opened:
            file = opened if opened.seekable() else io.BytesIO(opened.read())
            newer = _inspect(file, whole)
            file.seek(0)
            with blaming(None, newer or "cannot load"):
                # `torch.export.load` would log the cause, and raise an error that lacks it.
                contents = _torch.load_pt2(file)
            return contents.exported_programs["model"], contents.extra_files
    except OSError as error:
        raise FxPassesError(f"{path}: cannot read: {error.strerror or error}") from error
    except FxPassesError as error:
        raise FxPassesError(f"{path}: {error}") from error


def save(program: ExportedProgram, extra_files: dict[str, Any], path: str) -> None:
    # torch's writer aborts the process if its file fails under it, so it writes to memory.
    buffer = io.BytesIO()
    with blaming(path, "cannot save"):
        torch.export.save(program, buffer, extra_files=extra_files)
    write_atomically(path, lambda file: file.write(buffer.getbuffer()))


@contextlib.contextmanager
def blaming(path: str | None, what: str) -> Iterator[None]:
    """Restate an error, which a foreign file can cause anywhere in torch, as one line."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(_first_cause(error)).split()) or type(error).__name__
        if len(cause) > LONGEST_CAUSE and not isinstance(error, FxPassesError):
            cause = cause[:LONGEST_CAUSE] + " ..."
        raise FxPassesError(": ".join(filter(None, (path, what, cause)))) from error


def _first_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None and not isinstance(error, FxPassesError):
        error = error.__cause__
    return error


def _inspect(file: BinaryIO, whole: bool) -> str | None:
    """Raise if `file` holds no program. Returns a cause for a failure to load, if it is newer."""
    start = file.read(64)
    if not start:
        raise FxPassesError("the file is empty")
    for signature, kind in SIGNATURES.items():
        if re.match(signature, start) and not start.startswith(b"PK"):
            raise FxPassesError(f"this is {kind}, not an exported program; {HOW_TO_EXPORT}")
    if not b"PK".startswith(start[:2]):
        raise FxPassesError(f"this is not a .pt2 archive; {HOW_TO_EXPORT}")
    try:
        with zipfile.ZipFile(file) as archive:
            if all(entry.header_offset for entry in archive.infolist()):
                # Without its end, what `zipfile` finds is an archive that is stored inside it.
                raise zipfile.BadZipFile("its index is missing")
            return _inspect_entries(archive, whole)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError) as error:
        raise FxPassesError(f"the archive is cut off or damaged ({error})") from error


def _inspect_entries(archive: zipfile.ZipFile, whole: bool) -> str | None:
    # Every entry is under one folder, which is named for the file as it was first saved.
    entries = {name.partition("/")[2]: name for name in archive.namelist()}
    if "serialized_exported_program.json" in archive.namelist():
        raise FxPassesError("it is in the format of torch 2.7 or older; load and save it again")
    if "archive_version" not in entries:
        kinds = (kind for entry, kind in ENTRIES.items() if entry in entries)
        kind = next(kinds, "a zip archive of something else")
        raise FxPassesError(f"this is {kind}, not an exported program; {HOW_TO_EXPORT}")
    version = archive.read(entries["archive_version"]).decode().strip()
    if version != ARCHIVE_VERSION_VALUE:
        raise FxPassesError(f"{_too_new(None)}: its archive format is version {version[:20]!r}")
    others = [e for e in entries if e.startswith(("models/", "data/aotinductor/")) and e != PROGRAM]
    if PROGRAM not in entries:
        held = "compiled code or programs under other names" if others else "nothing else"
        raise FxPassesError(f"the archive has no program named 'model', and {held}")
    if whole and others:
        raise FxPassesError(f"the archive also holds {others[0]}, which a copy would lose")
    header = json.loads(archive.read(entries[PROGRAM]))
    if not isinstance(header, dict) or not isinstance(header.get("schema_version"), dict):
        raise ValueError("the program has no schema version")
    saved_by = str(header.get("torch_version"))
    schema = _numbers(str([header["schema_version"].get(part) for part in ("major", "minor")]))
    if _numbers(saved_by)[:2] > _numbers(torch.__version__)[:2]:
        return _too_new(saved_by)
    return _too_new(None) if schema > list(_torch.SCHEMA_VERSION) else None


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)]


def _too_new(saved_by: str | None) -> str:
    which = f" ({saved_by})" if saved_by else ""
    return f"it was saved by a newer torch{which}, and torch {torch.__version__} cannot read it"
