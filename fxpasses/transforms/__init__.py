"""Applying a plan to a graph."""

from ..planning.strategies import Strategy
from .recompute import Recompute
from .tile.strategy import Tiling

# In the order in which they offer their plans, each going on from those before it.
STRATEGIES: dict[str, Strategy] = {"recompute": Recompute(), "tile": Tiling()}
