"""Reports as JSON."""

import dataclasses
import json
import typing
from typing import Any

from ..errors import FxPassesError
from .data import GraphReport

FORMAT_VERSION = 1


def dumps(graphs: list[GraphReport]) -> str:
    records = list(map(dataclasses.asdict, graphs))
    for record in records:
        if not record["plan"]["limit"]:
            del record["plan"]
    return json.dumps(
        {"format_version": FORMAT_VERSION, "graphs": records}, indent=1, default=sorted
    )


def loads(content: str | bytes) -> list[GraphReport]:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise FxPassesError(f"not JSON: {error}") from error
    if not isinstance(document, dict) or "format_version" not in document:
        raise FxPassesError("not an fxpasses report: it has no format_version")
    if document["format_version"] != FORMAT_VERSION:
        raise FxPassesError(
            f"format_version is {document['format_version']!r}, "
            f"and this release reads version {FORMAT_VERSION}"
        )
    return _decode(list[GraphReport], document.get("graphs"), "graphs")


def _decode(kind: Any, value: Any, where: str) -> Any:
    container = typing.get_origin(kind)
    expected = dict if dataclasses.is_dataclass(kind) else list if container else kind
    value = float(value) if kind is float and type(value) is int else value
    if not isinstance(value, expected):
        raise FxPassesError(f"{where} should be a {expected.__name__}, not {value!r:.40}")
    if container:
        item = typing.get_args(kind)[0]
        return container(_decode(item, v, f"{where}[{i}]") for i, v in enumerate(value))
    if isinstance(value, dict):
        hints = typing.get_type_hints(kind)
        # A field with a default may be newer than the file.
        fields, missing = dataclasses.fields(kind), dataclasses.MISSING
        required = {each.name for each in fields if each.default is each.default_factory is missing}
        names = [name for name in hints if name in value or name in required]
        return kind(**{n: _decode(hints[n], value.get(n), f"{where}.{n}") for n in names})
    return value
