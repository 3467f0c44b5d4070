"""Every threshold that steers a rewrite or a plan, each with its reason."""

import math
from dataclasses import dataclass

import torch

KIB: int = 2**10
MIB: int = 2**20


@dataclass
class Policy:
    """How far the planner may go for a lower peak. The defaults are for no budget."""

    # Whether a segment gets options that cost time, among which each step then chooses.
    trades_time: bool = False
    # Backward casts a larger weight again. Only a saved cast survives a write to the weight.
    largest_saved_cast_bytes: float = math.inf
    # Attention may then run another kernel than it does under Inductor alone.
    drops_causal_masks: bool = False
    # A device's own figure applies if it is less.
    smallest_segment_bytes: float = math.inf
    # A cut may add this share to what its block saves, unless gradients make the peak.
    most_added_share: float = 1 / 8
    # All that a segment recomputes may be alive at once, so it makes at most this share of a step.
    most_segment_share: float = 1
    # Whether a segment ends at each size that depends on data, so that the rest is planned for it.
    waits_for_sizes: bool = False
    # A frozen twin of the model is then cut and fused as the model is, and compiles as fast.
    cuts_without_gradients: bool = False


WITHOUT_BUDGET: Policy = Policy()
WITH_BUDGET: Policy = Policy(
    trades_time=True,
    largest_saved_cast_bytes=128 * KIB,
    drops_causal_masks=True,
    smallest_segment_bytes=64 * KIB,
    most_added_share=math.inf,
    most_segment_share=1 / 8,
    waits_for_sizes=True,
    cuts_without_gradients=True,
)


@dataclass
class DeviceConstants:
    """The defaults are a CPU's."""

    smallest_tiled_bytes: int = 8 * MIB  # Up to this a tensor stays whole.
    share_tiled_for_a_budget: float = 1 / 2  # A budget's last plan tiles from this share of it.
    # A tile's temporaries take this many times as much, which a CPU's cache holds or fills a GPU.
    usual_tile: float = 3 / 4
    least_tile: float = 1 / 8
    # They take more for each byte that every tile reads whole, and each of a total that it adds to.
    tile_bytes_per_weight: float = 0.25
    tile_bytes_per_total: float = 1.25
    tile_alignment: int = 16  # A tile's length is a multiple of this, if it is twice as long.
    multiplications_per_launch: int = 500_000  # Calling a kernel takes as long as this many.
    # Memory that is new to the process and then misses the cache costs this much for each byte.
    multiplications_per_byte_spared: int = 12
    # Saving one byte is worth passing over this many in one operator. Without such a price, equal
    # savings would tie, and backward could recompute a residual stream from its very start.
    bytes_recomputed_per_byte_saved: int = 256
    # Even the last plan keeps a byte that spares passing over this many, as a norm's statistics do.
    bytes_passed_per_byte_kept: int = 64
    # An operator that passes over a byte takes as long as this many multiplications in a matmul.
    multiplications_per_byte: int = 3
    # Fused attention is recomputed if all of it is at most this share of the multiplications.
    most_attention_share: float = 0.03
    # Below this, a kernel to pack and one to unpack cost more than the bytes are worth.
    smallest_packed_bytes: int = 4096
    # A segment that makes and trains fewer bytes than this spends much of its time being called.
    smallest_segment_bytes: int = 2 * MIB
    # Attention takes this many rows at once where it needs a mask. Half as many get a call of their
    # own where they need none.
    rows_of_a_mask_tile: int = 256
    price_of_a_bias: float = 1.1  # The kernel that takes one needs this many times as long.
    vector_length: int = 16  # Packed rows are at least this long, so that their loops vectorise.
    # Whether dropout's mask is packed as it is drawn. On a GPU that would take the drawing out of
    # its kernel: a float32 for each element would be written, and the numbers would not be stock's.
    packs_masks_as_drawn: bool = True
    # Whether one seed gives the same numbers in any kernel. Triton's depend on the kernel's shape.
    draws_alike_twice: bool = True

    # `"auto"` plans for this share of the free memory. The allocator's gaps take the rest.
    usable_share: float = 0.85
    # It also leaves this much to workspaces, and to code that is yet to be compiled and loaded.
    reserved_bytes: int = 128 * MIB
    # Another library's loop over classes is still fast with tiles that have this many.
    fewest_tile_classes: int = 256

    # Inductor stores an expression that has more operations or reads than these.
    most_inlined_operations: int = 50
    most_inlined_reads: int = 12
    # Whether it also stores an exponential or the like that several operators read.
    stores_transcendentals: bool = True
    # Whether neighbouring loops are one call, whose buffers are all alive throughout.
    groups_loops: bool = True
    # Whether a matmul takes in the sum that follows it, even if a loop could.
    fuses_every_sum: bool = True
    # Whether allocating is nearly free, so that reusing a buffer gains no time.
    caches_allocations: bool = False
    # Sending a byte to the host takes as long as this many, unless that can be measured. With 0 the
    # device has no host apart from itself.
    multiplications_per_byte_offloaded: int = 0

    @property
    def usual_tile_bytes(self) -> float:
        return self.smallest_tiled_bytes * self.usual_tile


CPU: DeviceConstants = DeviceConstants()
GPU: DeviceConstants = DeviceConstants(
    tile_alignment=128,
    smallest_tiled_bytes=64 * MIB,
    share_tiled_for_a_budget=1,
    usual_tile=12,
    least_tile=1,
    tile_bytes_per_weight=1,
    multiplications_per_launch=1_000_000_000,
    multiplications_per_byte_spared=0,
    multiplications_per_byte=50,
    bytes_passed_per_byte_kept=1024,  # Or LoRA's narrow results would stay, in every block.
    smallest_segment_bytes=32 * MIB,
    rows_of_a_mask_tile=1024,
    price_of_a_bias=2,
    packs_masks_as_drawn=False,
    draws_alike_twice=False,
    reserved_bytes=256 * MIB,
    fewest_tile_classes=8192,
    most_inlined_operations=30,
    most_inlined_reads=8,
    stores_transcendentals=False,
    groups_loops=False,
    fuses_every_sum=False,
    caches_allocations=True,
    multiplications_per_byte_offloaded=12_000,  # 600 TFLOPS beside 25 GB/s.
)


def constants_for(device: torch.device) -> DeviceConstants:
    return CPU if device.type == "cpu" else GPU


# --- Live bytes

# Less than this is lost in an allocator's rounding, and is no reason to decline a rewrite.
NEGLIGIBLE_BYTES: int = 64 * KIB
# What a peak may be short by, as shares of what comes and goes within a graph. A dry run shows all
# but what a library takes for itself.
MARGIN_OF_MODEL: float = 0.1
MARGIN_OF_DRY_RUN: float = 0.03
# Inductor stores an expression that several operators read if it reads more buffers than this.
MOST_SHARED_READS: int = 4
# It fuses no loops that only read the same buffer across more kernels than this.
FARTHEST_FUSION: int = 64

# --- Segments

# Repeats are cut if that spares compiling this many steps, or hands over this share of the peak.
FEWEST_REPEATED_STEPS: int = 64
LEAST_SHARE_OF_REPEATS: float = 0.1
# A graph with twice as many steps may have several shorter runs, as a network of stages has.
FEWEST_STEPS_IN_A_STAGE: int = 16
# A segment's call costs as much as a few kernels, so it has this many steps, or large tensors.
FEWEST_STEPS: int = 24
MOST_STEPS_OF_A_BLOCK: int = 400  # With LoRA on a quantized base, a transformer's has about 250.
# Cuts between blocks that share weights may add this share to a peak that gradients make.
MOST_RISE_BY_CUTS: float = 0.01
# Where nothing repeats, each cut means one more compile, so it takes this share off the peak.
LEAST_GAIN_OF_A_CUT: float = 0.2
MOST_LONE_CUTS: int = 7
# A segment's input and its gradient, and their copies in another layout, are alive beside its own
# values. So cuts surely pay only if the step holds this many times what crosses one.
CROSSINGS_THAT_PAY: int = 6
# A longer stretch is cut, though it might run in tiles: its loop would compile as one graph.
MOST_STEPS_IN_TILES: int = 128
# The length of a segment's input of seeds, which is fixed before it is known how many it reads.
MOST_SEEDS: int = 1024

# --- A segment's plans

# The caller's tensor is copied for a reader whose result is this many times as large.
SMALL_BESIDE: int = 16
# Each change to the first plan costs several estimates of its peak.
MOST_CHANGES: int = 8
# A wait costs one more pass over a tensor, so it has to take this share off the peak.
LEAST_GAIN_OF_A_WAIT: float = 0.01
# Each plan between the first and the last may cost a compile, so they are few, and this share of
# the whole range apart.
MOST_PLANS_BETWEEN: int = 2
LEAST_GAP_BETWEEN_PLANS: float = 0.12
# So may another variant of forward or backward, which has to take this share off its peak.
LEAST_GAIN_OF_A_VARIANT: float = 0.1
# Recomputing the outputs may keep this share of their bytes more, as for a last bias.
MOST_KEPT_FOR_OUTPUTS: float = 1 / 8

# --- The solver. These keep it quick enough to run before each step.

LONGEST_GROUP: int = 8  # Of inputs in a row that are recomputed from one that is kept.
GRAIN: float = 1 / 256  # Partial schedules that hold within this share of each other count as one.
# With a host there are more choices. They count as one within this share of the limit, and within
# one of so many levels of the host's memory.
GRAIN_WITH_A_HOST: float = 1 / 24
LEVELS_OF_THE_HOST: int = 4
MOST_CAPS: int = 12  # Searches, for a backward that retains the graph.
POINTS_OF_A_CURVE: int = 8  # Searches, for a report's tradeoffs.
MOST_CALLS_PLANNED_EACH: int = (
    8  # Of graphs and eager code. Later ones are planned when room is out.
)

# --- `"auto"` and `prepare`

# Lengths change, so a step that is compiled at a shorter one is planned as if it were this long.
PLANNED_LENGTH: int = 1024
# An optimizer that is not known is taken to keep as many tensors for each weight as Adam does.
USUAL_OPTIMIZER_TENSORS: int = 2
# Once a step takes this share of what is free, the allocator has to give freed blocks back.
TIGHT_SHARE: float = 0.4
# On a GPU it then splits no block above this share of the card, or this size if that is more.
MOST_SPLIT_SHARE: float = 1 / 64
LEAST_SPLIT_LIMIT_BYTES: int = 128 * MIB
# On a CPU, tensors from this size up then bypass the heap.
SMALLEST_MAPPED_BYTES: int = 256 * KIB
# What CUDA itself takes of a card, beside PyTorch's allocator.
CUDA_CONTEXT_BYTES: int = 600 * MIB
# A cross-entropy holds its log-probabilities, their gradient and that of the logits, in float32.
TENSORS_OF_A_LOSS: int = 3

# --- Offloading

# A copy slows the kernels beside it by this share of its own time, so none is made for nothing.
SLOWING_BY_A_COPY: float = 0.02
LAUNCHES_OF_A_COPY: int = 16  # A segment has several storages, and streams to order.
# Pinned memory comes in slabs of a power of two, which the host's allocator does not round up. They
# are this large, or smaller if the budget would otherwise have fewer than so many.
LARGEST_SLAB_BYTES: int = 64 * MIB
FEWEST_SLABS: int = 32
# Pinned memory cannot be swapped, so `"auto"` takes this share. Data loaders need the rest.
PINNED_SHARE: float = 0.75
# The bus is timed on this many copies of so many bytes, beside as many matmuls of this width.
PROBES: int = 4
PROBED_BYTES: int = 16 * MIB
PROBED_WIDTH: int = 2048

# --- Eager code

LONGEST_REPLAY: int = 48  # In operators and their operands. An expert's has about half as many.
# A function of at most this many steps stays eager where a loop calls it on rows that data picks.
MOST_STEPS_OF_AN_EXPERT: int = 64

# --- Tiles

# A head's result is at least this many times as wide as its input, or tiles would spare little.
LEAST_WIDENING: int = 2
# No MLP widens this much, so it is a head even where it cannot be seen what reads the result.
BEYOND_AN_MLP: int = 5
# A tensor with this many times fewer elements than the logits is small enough to exist whole.
NARROWING: int = 4
# Tiles have to take this much off a graph's peak to be worth their loop.
LEAST_BYTES_SPARED_BY_TILES: int = 64 * KIB
# A loop over tiles is slower than its operators are whole, by this share of the segment's time.
PRICE_OF_TILES: float = 0.03
# Where attention is this share of a segment's multiplications, a tiled plan may keep its result.
SHARE_OF_LONG_ATTENTION: float = 0.35
# A tile takes at most this share of its loop's temporaries, and grows to that of the widest one.
TILE_SHARE: float = 0.22
# A stretch takes in the tensors that are up to so many times smaller than its widest. Each is
# tried, and a further one has to take this share off the price.
EXTENTS: tuple[int, ...] = (2, 8, 64)
LEAST_GAIN_OF_AN_EXTENT: float = 0.15
# Where one place along an axis is more than a tile should take, the excess counts this often more.
PRICE_OF_A_SHORT_AXIS: int = 3
# A stretch spares this many times the bytes that enter and leave it.
LEAST_BULGE: int = 2
# An interpolation's gradient is gathered if that reads each element at most this often.
MOST_WINDOW_READS: int = 3
# A tile that is shorter than this cannot shrink to fit its plan, so a budget measures its code.
SHORTEST_SHRINKING_TILE: int = 8
# On a GPU a body is compiled apart for the lengths that are multiples of this.
KNOWN_MULTIPLE: int = 16
# Generated code may count a tile's elements in 32 bits.
MOST_TILE_ELEMENTS: int = 2**30
# A CPU widens the factors of a half-precision product to add it up in float32, in this many parts.
WIDENED_PARTS: int = 8

# --- Masks

# A call of attention's kernel takes this share of a usual tile's bytes, or as many as the query.
SHARE_OF_AN_ATTENTION_CALL: float = 1 / 3
LAUNCHES_OF_A_MASK_TILE: int = 20  # With the slicing and the copies around its kernel.
BIAS_ALIGNMENT: int = 16  # A GPU's kernel wants each row of a bias to start at a multiple.
ROWS_OF_A_KERNEL: int = 128  # It pads its sums to a multiple.
BYTES_OF_A_ROWS_SUMMARY: int = 96  # Which keys it sees, with the temporaries of finding that out.

# --- Compiling

YOUNG_OBJECTS: int = 100_000  # Between garbage collections, which slow a trace down.
MOST_MASK_ELEMENTS: int = 2**28  # A constant mask is looked at while compiling, on the host.
MOST_POOLING_WINDOWS: int = 4  # A gathered gradient reads each window that covers an element.
MOST_LAYOUTS_TRIED: int = 720  # All orders of six dimensions, for a view that is returned.

# --- Per-sample gradients

# For each shape of sample, this many graphs are compiled at first sight. Each further one must
# recur twice as often as the last among the recent calls that had none, which bounds their number.
FREE_GRAPHS: int = 8
REMEMBERED_MISSES: int = 1024
# Products that are narrower, or in more blocks, run far below a processor's speed.
SMALLEST_BLOCK: int = 32
MOST_BLOCKS: int = 4
