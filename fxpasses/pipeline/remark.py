"""What a pass says of its work."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Remark:
    """One rewrite that a pass made or declined."""

    pass_name: str
    applied: bool
    reason: str
    source: str  # "file.py:12", or empty if the graph does not say
    module: str  # as in `named_modules`
    node: str
