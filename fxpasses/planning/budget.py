"""Budgets and sizes as people type and read them."""

import math
import numbers
import re
import unicodedata
from fractions import Fraction
from typing import Literal, NamedTuple

from ..errors import FxPassesError

Budget = int | Literal["min", "auto"]

FORMS = 'give bytes, a size such as "8GB", "7.5 GiB" or "512mb", or "min" or "auto"'
SIZE = re.compile(r"(\d[\d_]*\.?\d*|\.\d+)(e[+]?\d{1,2})?\s*(?:([kmgt])(i?))?(?:b|bytes?)?")
# No step trains in so few bytes, but a card has so many gigabytes.
LARGEST_WITHOUT_UNIT = 1024


class Budgets(NamedTuple):
    memory: Budget | None = None
    host: Budget | None = None


def parse_budgets(memory: object, host: object) -> Budgets:
    """A host's budget alone asks for offloading whenever the device would run out."""
    found = Budgets(parse_budget(memory), parse_budget(host, "host_budget"))
    return found._replace(memory=found.memory or "auto") if found.host else found


def parse_budget(value: object, name: str = "memory_budget") -> Budget | None:
    """GB is 1000**3 bytes, and GiB is 1024**3."""
    if value is None:
        return None
    size: Fraction | None = None
    if isinstance(value, str):
        text = unicodedata.normalize("NFKC", value).strip().strip("\ufeff").strip().lower()
        if text in ("min", "auto"):
            return "min" if text == "min" else "auto"
        if re.search(r"\d,\d", text):
            raise FxPassesError(
                f"{name} {value!r} has a comma, which could mark decimals or thousands; " + FORMS
            )
        if match := SIZE.fullmatch(text):
            digits, exponent, prefix, is_binary = match.groups(default="")
            unit = (1024 if is_binary else 1000) ** ("kmgt".index(prefix) + 1 if prefix else 0)
            size = Fraction(digits.replace("_", "") + exponent) * unit
    elif isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value):
        size = Fraction(float(value))
    has_unit = isinstance(value, str) and text[-1:].isalpha()
    if size is not None and 0 < size <= LARGEST_WITHOUT_UNIT and not has_unit:
        raise FxPassesError(
            f"{name}={value!r} would be bytes, so a unit is probably missing, as in "
            f'"{float(size):g}GB"; {FORMS}'
        )
    if size is None or size < 1:
        raise FxPassesError(f"{name} cannot be {value!r}; {FORMS}")
    return math.floor(size)


def format_bytes(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
