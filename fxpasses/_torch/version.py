"""The release of torch. Importing this refuses one that is too old."""

import re

import torch

from ..errors import FxPassesError

OLDEST_TORCH = (2, 11)

TORCH = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))

if TORCH < OLDEST_TORCH:
    raise FxPassesError(
        f"fxpasses needs torch {OLDEST_TORCH[0]}.{OLDEST_TORCH[1]} or newer, "
        f"and found {torch.__version__}"
    )
