"""The Python side of `scripts/simulate-cuda`. See docs/cuda.md."""
