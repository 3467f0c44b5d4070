"""How much more this process can allocate on a device."""

import ctypes
import functools
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from .. import _torch, config
from ..errors import FxPassesError

M_MMAP_THRESHOLD = -3  # As in malloc.h.
CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIPS = Path("/proc/self/cgroup")
# By a line's controllers: the folder, the files of the limit and the usage, and the file cache.
CGROUP_VERSIONS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_on_host(ranks: int | None = None) -> int:
    """This process's share among so many, which by default are the machine's ranks."""
    ranks = ranks or int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    shared = min([psutil.virtual_memory().available, *_left_by_containers()])
    return min([shared // ranks, *_left_by_rlimits()])


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return free_on_host()
    if device.type != "cuda":
        raise FxPassesError(
            f'memory_budget="auto" cannot tell how much is free on the {device.type} device; '
            'give a size such as "8GB", or "min"'
        )
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(torch.cuda.get_per_process_memory_fraction(device) * total)
    capacity = min(free + torch.cuda.memory_reserved(device), allowed)
    return capacity - torch.cuda.memory_allocated(device)


def scattered_bytes(device: torch.device) -> int:
    """The free bytes that lie between live tensors, and so serve only tensors that fit there."""
    stats = torch.cuda.memory_stats(device) if device.type == "cuda" else {}
    return stats.get("inactive_split_bytes.all.current", 0)


def release_freed(device: torch.device) -> None:
    """Blocks that were freed at other sizes would be split, and leave gaps as large as tensors.

    glibc also stops keeping large blocks, which makes allocating slower.
    """
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, config.SMALLEST_MAPPED_BYTES)
        libc.malloc_trim(0)


@functools.cache
def stop_splitting_large_blocks(device: torch.device) -> None:
    """A small tensor that outlives a block from which it was split keeps all of that reserved.

    The user's own settings for the allocator stand.
    """
    if device.type == "cuda" and torch.cuda.get_allocator_backend() == "native":
        total = (
            torch.cuda.get_per_process_memory_fraction(device) * torch.cuda.mem_get_info(device)[1]
        )
        largest = max(config.LEAST_SPLIT_LIMIT_BYTES, int(total * config.MOST_SPLIT_SHARE))
        _torch.state.set_allocator_default(f"max_split_size_mb:{largest // config.MIB}")


def _left_by_rlimits() -> Iterator[int]:
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - taken


def _left_by_containers() -> Iterator[int]:
    """The limit of any cgroup above this process holds too."""
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers not in CGROUP_VERSIONS:
            continue
        root, limit, usage, cache = CGROUP_VERSIONS[controllers]
        own = Path(path.lstrip("/"))
        for folder in (CGROUPS / root / each for each in (own, *own.parents)):
            if (folder / limit).exists() and (
                most := (folder / limit).read_text().strip()
            ) != "max":
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int(most) - int((folder / usage).read_text()) + int(stats.get(cache, 0))
