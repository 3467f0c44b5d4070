"""`python -m fxpasses`."""

import sys

from .cli import main

sys.exit(main())
