"""A digest of all that decides a pipeline's result."""

import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path

from .base import Pass

PACKAGE = Path(__file__).parents[1]


def cache_key(passes: Iterable[object]) -> str | None:
    """None if some pass has no key."""
    digest = hashlib.sha256(_source_digest())
    for item in passes:
        if not isinstance(item, Pass) or (key := item.cache_key()) is None:
            return None
        kind = type(item)
        digest.update(repr((kind.__module__, kind.__qualname__, item.stage, key)).encode())
    return digest.hexdigest()


@functools.cache
def _source_digest() -> bytes:
    digest = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()
