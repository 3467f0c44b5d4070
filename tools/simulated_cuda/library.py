"""The variables of the preloaded stand-in, whose source is in `stand_in/`."""

import ctypes
import functools
import os


def is_simulated() -> bool:
    return "SIMULATED_CUDA" in os.environ


def launches() -> int:
    """Kernels, library calls, fills and copies on the device, since the process began."""
    return _variable("simulated_launches").value


def reads() -> int:
    """Copies to the host since the process began. What a kernel should have written is missing."""
    return _variable("simulated_reads").value


def pinned_bytes() -> int:
    """What the host's allocator has asked CUDA for, and not given back."""
    function = stand_in().simulated_pinned_bytes
    function.restype = ctypes.c_size_t
    return function()


def make_all_copies_real() -> None:
    """Tensors that are copied to the device then take up the host's memory."""
    _variable("simulated_copy_limit").value = -1


@functools.cache
def stand_in() -> ctypes.CDLL:
    if not is_simulated():
        raise RuntimeError("CUDA is not simulated: run this command through scripts/simulate-cuda")
    return ctypes.CDLL(os.environ["SIMULATED_CUDA"])


def _variable(name: str) -> ctypes.c_size_t:
    return ctypes.c_size_t.in_dll(stand_in(), name)
