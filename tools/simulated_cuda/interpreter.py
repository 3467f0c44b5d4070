"""Real values from the code that Inductor generates for CUDA. Slow: for small models only."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.utils import fresh_cache
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime.interpreter import TensorHandle

from . import library
from .host import ComputeOnHost, on_host


@contextlib.contextmanager
def computing_values() -> Iterator[None]:
    """Triton kernels run in Triton's interpreter, and all other operators on the CPU."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError("set TRITON_INTERPRET=1 before Triton is imported")
    library.make_all_copies_real()
    run = CachingAutotuner.run

    def run_on_host(kernel: CachingAutotuner, *args: Any, **kwargs: Any) -> Any:
        # Masked lanes divide by zero and overflow freely.
        with _disable_current_modes(), np.errstate(all="ignore"):
            return run(kernel, *map(on_host, args), **kwargs)

    with (
        fresh_cache(),
        mock.patch.object(CachingAutotuner, "run", run_on_host),
        mock.patch.object(triton_helpers, "libdevice", _Libdevice()),
        sdpa_kernel(SDPBackend.MATH),  # CUDA's fused attention has no twin on the CPU.
        ComputeOnHost(),
    ):
        yield


class _Libdevice:
    """The interpreter cannot call CUDA's math library, so torch's functions stand in by name."""

    def __getattr__(self, name: str) -> Callable[..., tl.tensor]:
        function = getattr(torch, name)

        def call(*args: Any) -> tl.tensor:
            tensors = [arg for arg in args if isinstance(arg, tl.tensor)]
            values = [torch.tensor(a.handle.data) if isinstance(a, tl.tensor) else a for a in args]
            result = function(*values).numpy()
            like = max(tensors, key=lambda tensor: len(tensor.shape))
            dtype = tl.int1 if result.dtype == bool else like.dtype
            kind = tl.block_type(dtype, [*result.shape]) if like.type.is_block() else dtype
            return tl.tensor(TensorHandle(result, dtype), kind)

        return call
