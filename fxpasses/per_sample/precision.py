"""Float32 matmuls in full precision, whatever the user has allowed."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def full_precision_matmuls() -> Iterator[None]:
    """PyTorch has an old setting and newer ones, and raises on reading the old if they disagree."""
    libraries: list[Any] = [torch.backends.cuda, torch.backends.mkldnn]
    before = [(library.matmul, library.matmul.fp32_precision) for library in libraries]
    if all(precision in ("none", "ieee") for _, precision in before):
        yield
        return
    for matmul, _ in before:
        matmul.fp32_precision = "ieee"
    old_setting = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(old_setting)
        for matmul, precision in before:
            # A value that was inherited from a wider setting must go on following it.
            matmul.fp32_precision = "none"
            if matmul.fp32_precision != precision:
                matmul.fp32_precision = precision
