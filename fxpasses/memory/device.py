"""The constants that depend on the kind of device."""

from dataclasses import dataclass, replace

import torch
from torch.fx import Graph

from ..graph.nodes import tensor_of

MIB = 2**20


@dataclass
class Constants:
    smallest_logits_bytes: int  # Up to this they stay whole.
    # A chunk's length is a multiple of `chunk_alignment`. More rows than `most_rows` gain no time.
    chunk_alignment: int
    most_rows: int
    # Whether a chunk that is laid out class by class may be short and still multiply fast.
    has_short_chunks: bool
    # Saving one byte is worth passing over this many in one operator. Without such a price, equal
    # savings would tie, and backward could rebuild a residual stream from its very start.
    bytes_rebuilt_per_byte_saved: int
    # An operator that passes over a byte takes as long as this many multiplications in a matmul.
    multiplications_per_byte: int
    # Fused attention is repeated if all of it is at most this share of the multiplications.
    most_attention_share: float
    # Below this, a kernel to pack and one to unpack cost more than the bytes are worth.
    smallest_packed_bytes: int
    # A segment that makes and trains fewer bytes than this spends much of its time being called.
    smallest_segment_bytes: int
    vector_length: int
    # Whether dropout's mask is packed as it is drawn. On a GPU that would take the drawing out of
    # its kernel: a float32 for each element would be written, and the numbers would not be stock's.
    packs_masks_as_drawn: bool
    # Whether one seed gives the same numbers in any kernel. Triton's depend on the kernel's shape.
    draws_alike_twice: bool

    # Inductor stores an expression that has more operations or reads than these.
    most_inlined_operations: int
    most_inlined_reads: int
    # Whether it also stores an exponential or the like that several operators read.
    stores_transcendentals: bool
    # Whether neighbouring loops are one call, whose buffers are all alive throughout.
    groups_loops: bool
    # Whether a matmul takes in the sum that follows it, even if a loop could.
    fuses_every_sum: bool
    # Whether allocating is nearly free, so that reusing a buffer gains no time.
    caches_allocations: bool


CPU = Constants(
    smallest_logits_bytes=8 * MIB,
    chunk_alignment=16,
    most_rows=384,
    has_short_chunks=True,
    bytes_rebuilt_per_byte_saved=256,
    multiplications_per_byte=3,
    most_attention_share=0.03,
    smallest_packed_bytes=4096,
    smallest_segment_bytes=2 * MIB,
    vector_length=16,
    packs_masks_as_drawn=True,
    draws_alike_twice=True,
    most_inlined_operations=50,
    most_inlined_reads=12,
    stores_transcendentals=True,
    groups_loops=True,
    fuses_every_sum=True,
    caches_allocations=False,
)
GPU = replace(
    CPU,
    chunk_alignment=128,
    most_rows=4096,
    has_short_chunks=False,
    multiplications_per_byte=50,
    smallest_segment_bytes=32 * MIB,
    packs_masks_as_drawn=False,
    draws_alike_twice=False,
    most_inlined_operations=30,
    most_inlined_reads=8,
    stores_transcendentals=False,
    groups_loops=False,
    fuses_every_sum=False,
    caches_allocations=True,
)


def constants_for(device: torch.device) -> Constants:
    return CPU if device.type == "cpu" else GPU


def constants_of(graph: Graph) -> Constants:
    """Those of the accelerator, if any of the graph's inputs is on one."""
    tensors = map(tensor_of, graph.find_nodes(op="placeholder"))
    return CPU if all(tensor is None or tensor.is_cpu for tensor in tensors) else GPU


def allocated(nbytes: int, device: torch.device) -> int:
    """What the allocator counts. A GPU's gives away the rest of a segment if that is small."""
    if device.type == "cpu":
        return nbytes
    size = -(-nbytes // 512) * 512
    if size <= MIB:
        return size
    segment = 20 * MIB if size < 10 * MIB else -(-size // (2 * MIB)) * 2 * MIB
    count, rest = divmod(segment, size)
    return size + rest // count if rest <= MIB else size
