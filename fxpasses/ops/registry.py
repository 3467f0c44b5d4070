"""Every fact about operators: a group for each yes or no, and a table for each formula.

An operator goes by one name, whether a node calls it as ATen's, as a function or method of torch,
or as one of Python's. One that is in no row is a library call that takes no time beyond its bytes.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node, map_arg

from .. import _torch
from ..graph.nodes import arguments, has_signature, torch_name
from ..graph.values import value_of
from . import formulas
from .formulas import Arguments


@functools.lru_cache(maxsize=4096)
def name_of_op(target: Any) -> str:
    """Such as "mm". An operator from outside ATen and prims keeps its namespace."""
    packet = getattr(target, "overloadpacket", target)
    if isinstance(packet, _torch.OpOverloadPacket):
        return str(packet).removeprefix("aten.").removeprefix("prims.")
    is_known = isinstance(packet, _torch.HigherOrderOperator) or is_pythons(packet)
    return packet.__name__ if is_known else ""


def is_pythons(target: Any) -> bool:
    return getattr(target, "__module__", None) == "_operator"


def is_custom(node: Node) -> bool:
    """Whether it calls an operator from outside ATen and prims, or a nested graph."""
    return "." in name_of_op(node.target) or isinstance(node.target, _torch.HigherOrderOperator)


def op_name(node: Node) -> str:
    return name_of_op(node.target) or torch_name(node) or ""


class Group:
    """`node in group` tells whether the node calls one of these, or one that has `tag`."""

    def __init__(self, names: str = "", *others: "Group", tag: Any = None) -> None:
        self.names: set[str] = set(names.split()).union(*(other.names for other in others))
        self._tag = tag

    def __contains__(self, node: Node) -> bool:
        is_tagged = self._tag is not None and self._tag in getattr(node.target, "tags", ())
        return is_tagged or op_name(node) in self.names


class Table(dict[str, Callable[[Arguments], Any]]):
    """Formulas by an operator's name. Calling it on a node gives 0 where there is none."""

    def __init__(self, *rows: tuple[Group, Callable[[Arguments], Any]]) -> None:
        super().__init__({name: rule for group, rule in rows for name in group.names})

    def __call__(self, node: Node) -> Any:
        rule = self.get(name_of_op(node.target)) if has_signature(node) else None
        return rule(map_arg(arguments(node) | {"result": node}, value_of)) if rule else 0


# --- Cost

# Each has its query and then its key first, as [batch, heads, length, width].
FUSED_ATTENTION = Group(
    """_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
    _scaled_dot_product_fused_attention_overrideable fxpasses.attention flex_attention"""
)
_ATTENTION_BACKWARD = Group(" ".join(f"{name}_backward" for name in FUSED_ATTENTION.names))
ATTENTION_KERNELS = Group("", FUSED_ATTENTION, _ATTENTION_BACKWARD)
ATTENTION = Group(
    """scaled_dot_product_attention multi_head_attention_forward
    _scaled_dot_product_attention_math_for_mps""",
    FUSED_ATTENTION,
)
# Each has its two factors last, and returns new contiguous memory that autograd does not save.
MATMUL_KERNELS = Group("mm bmm addmm baddbmm mv addmv")
MATMULS = Group("linear bilinear matmul einsum", MATMUL_KERNELS)
# Each has its two factors first, and then the ends of its groups.
GROUPED_MATMULS = Group("_grouped_mm transformers.grouped_mm_fallback fxpasses.grouped_mm")
GROUPED_GRADIENTS = Group("transformers.grouped_mm_fallback_backward")
# Each has its left factor first, and a weight in a form of its own.
QUANTIZED_MATMULS = Group(
    """_int_mm _weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu
    bitsandbytes.gemm_4bit bitsandbytes.gemv_4bit bitsandbytes.int8_linear_matmul"""
)
# These also have scales for their rows.
SCALED_MATMULS = Group(
    """_scaled_mm _scaled_mm_v2 _scaled_grouped_mm _scaled_grouped_mm_v2 bitsandbytes.int8_scaled_mm
    bitsandbytes.int8_mixed_scaled_mm"""
)
_OTHER_MATMULS = Group("", GROUPED_MATMULS, QUANTIZED_MATMULS, SCALED_MATMULS)
CONVOLUTION_KERNELS = Group("convolution convolution_backward")
CONVOLUTIONS = Group(
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d", CONVOLUTION_KERNELS
)
PRODUCTS = Group(
    "", MATMULS, _OTHER_MATMULS, GROUPED_GRADIENTS, CONVOLUTIONS, ATTENTION, _ATTENTION_BACKWARD
)
# Each calls graphs of its own, but is a step of a block, and not a block as a checkpoint is.
ONE_OPERATOR = Group("flex_attention autograd_function_apply")
# These read only as much as they return.
GATHERS = Group("embedding index _unsafe_index gather")

_EFFICIENT = "_scaled_dot_product_efficient_attention"

MULTIPLICATIONS = Table(
    (MATMUL_KERNELS, formulas.matmul_multiplications),
    (_OTHER_MATMULS, formulas.multiplications_of_first),
    (GROUPED_GRADIENTS, formulas.multiplications_of_gradients),
    (CONVOLUTION_KERNELS, formulas.convolution_multiplications),
    (ATTENTION_KERNELS, formulas.attention_multiplications),
)
_POOLING_OFFSETS = Group(
    "_low_memory_max_pool_with_offsets _low_memory_max_pool_offsets_to_indices"
)
# The bytes that a kernel takes while it runs.
SCRATCH = Table(
    (CONVOLUTION_KERNELS, formulas.convolution_scratch),
    (_ATTENTION_BACKWARD, formulas.attention_scratch),
    (Group("bitsandbytes.gemm_4bit bitsandbytes.gemv_4bit"), formulas.dequantized_weight),
    (Group("bitsandbytes.dequantize_4bit"), formulas.dequantizing_scratch),
    (Group("bitsandbytes.int8_scaled_mm bitsandbytes.int8_mixed_scaled_mm"), formulas.int32_sums),
    (_POOLING_OFFSETS, formulas.pooling_indices),
)
# What it takes beyond that, given its operands' real strides.
KERNEL_COPIES = Table(
    (CONVOLUTION_KERNELS, formulas.convolution_copies),
    (Group(_EFFICIENT), formulas.wide_head_copies),
    (Group(f"{_EFFICIENT}_backward"), formulas.efficient_backward_copies),
    (Group("_scaled_dot_product_flash_attention_backward"), formulas.attention_backward_copies),
)

# --- Recomputing

_DEQUANTIZERS = Group(
    """bitsandbytes.dequantize_4bit bitsandbytes.dequantize_blockwise
    bitsandbytes.int8_vectorwise_dequant bitsandbytes.int8_mm_dequant"""
)
# Beyond the pointwise ones and those on the list of PyTorch's partitioner. Each only moves memory.
CHEAP = Group(
    "cat constant_pad_nd embedding _unsafe_index slice_scatter select_scatter repeat avg_pool2d",
    _DEQUANTIZERS,
)
# These round to a narrower type, as a cast does, so their integers are no choices.
QUANTIZERS = Group("bitsandbytes.int8_vectorwise_quant")
# The custom operators that are known to have no effect. `register_operator` adds to it.
PURE = Group("fxpasses.attention flex_attention", _OTHER_MATMULS, _DEQUANTIZERS, QUANTIZERS)
# What eager code computes from their results can be dropped.
STARTING_REPLAYS = Group("index index_select gather")
# Their backward reads no operand that takes a gradient.
SAVING_NOTHING = Group(
    """add add_ iadd sub getitem dropout to type_as float contiguous clone view reshape flatten
    transpose permute squeeze unsqueeze"""
)

# --- Randomness and effects

RANDOM = Group(tag=torch.Tag.nondeterministic_seeded)
# Inductor computes these from a seed, in a way that depends on the kernel.
DRAWN_FROM_SEED = Group("inductor_random inductor_randint")
# These give the same numbers again from the generator's state.
DRAWN_FROM_STATE = Group("native_dropout", FUSED_ATTENTION)
# These return an input, or a view of one, although no schema says so.
UNDECLARED_ALIASES = Group(
    """_unsafe_view unsafe_split unsafe_chunk unsafe_split_with_sizes lift_fresh atleast_1d
    atleast_2d atleast_3d broadcast_tensors meshgrid einsum type_as sum_to_size to_dense
    cartesian_prod conj_physical data dropout feature_dropout alpha_dropout feature_alpha_dropout
    dropout1d dropout2d dropout3d cpu cuda type as_tensor asarray float double half bfloat16 long
    int short char byte bool"""
)
# Their result is contiguous, whatever their operands' strides.
CONTIGUOUS = Group("linear zeros ones full arange rand randn eye", MATMUL_KERNELS)

# --- Rounding

CASTS = Group("convert_element_type _to_copy")
# Each value that these return is one of their operand's.
SELECTIONS = Group("amax amin max min topk sort kthvalue median cummax cummin")
INDEXING = Group("argmax argmin bucketize searchsorted", SELECTIONS)
# Their backward compares the result with the operand, or exponentiates the difference.
READ_WITH_OPERAND = Group("logcumsumexp _ctc_loss segment_reduce")
SIGNS = Group("sign sgn signbit")
COMPARISONS = Group("eq ne lt le gt ge", SIGNS)
STAIRCASES = Group("floor ceil round trunc frac fmod remainder")
EXACT_COPIES = Group("clone where cat repeat constant_pad_nd full scalar_tensor")
# Each is a library's kernel, moves its operands, or is rounded correctly.
REPRODUCIBLE = Group(
    """add sub mul div neg abs sqrt relu clamp clamp_min clamp_max maximum minimum slice_scatter
    _cdist_forward convolution logical_and logical_or logical_not""",
    *(MATMUL_KERNELS, GATHERS, EXACT_COPIES, CASTS, SELECTIONS, COMPARISONS),
)

_POOLS = "max_pool{0}d_with_indices adaptive_max_pool{0}d fractional_max_pool{0}d"
# How many values its second result can take, where that is an index.
INDEX_RANGES = Table(
    (Group("_low_memory_max_pool_with_offsets"), lambda call: math.prod(call["kernel_size"])),
    (Group(_POOLS.format(2)), lambda call: math.prod(call["self"].shape[-2:])),
    (Group(_POOLS.format(3)), lambda call: math.prod(call["self"].shape[-3:])),
    (SELECTIONS, lambda call: call["self"].shape[call["dim"]] if call["self"].ndim else 1),
)

# --- What Inductor makes of them

POINTWISE = Group("fma", CASTS, tag=torch.Tag.pointwise)
# An element of the result does not come from the same place in the operands.
MOVING = Group(
    """_unsafe_masked_index constant_pad_nd slice_scatter select_scatter repeat rev avg_pool2d
    avg_pool2d_backward _adaptive_avg_pool2d""",
    GATHERS,
)
INLINED = Group(
    """copy iota full scalar_tensor lift_fresh_copy _low_memory_max_pool_offsets_to_indices
    inductor_lookup_seed""",
    *(POINTWISE, MOVING),
    tag=torch.Tag.pointwise,
)
REDUCTIONS = Group(
    """sum mean amax amin max min argmax argmin prod any var var_mean prepare_softmax_online
    _low_memory_max_pool_with_offsets"""
)
# Before they are decomposed, these hide a reduction over the last dimension.
NORMS = Group("layer_norm rms_norm softmax log_softmax normalize")
# Each writes into a copy of its first operand.
SCATTERS = Group(
    """index_put _unsafe_index_put _unsafe_masked_index_put_accumulate scatter scatter_add
    scatter_reduce"""
)
NEVER_INLINED = Group("cat copy_", DRAWN_FROM_SEED)
_BARRIERS = Group("inductor_force_stride_order _c10d_functional.wait_tensor")
VIEWS_OF_MEMORY = Group("as_strided", _BARRIERS)  # They need their base stored.
TRANSCENDENTAL = Group("exp log log10 log1p log2 sigmoid tanh")
RESHAPES = Group("view reshape _unsafe_view")
# A loop follows the order of the memory if it can, so `permute` is among them.
KEEPING_ORDER = Group("alias detach squeeze unsqueeze permute expand", RESHAPES, _BARRIERS)
# These take a tensor only for its device, or to wait for it.
ALLOCATING = Group("new_empty new_empty_strided")
WRITING_TO_OUT = Group("", MATMUL_KERNELS, ALLOCATING)  # Calls whose result Inductor allocates.

# --- Axes

# Where a scaled operand may stand for the result to scale with it. With `any` just one of those
# places has one, as in a product. With `all` each has one or is zero, as in a sum.
LINEAR_IN = {
    Group(
        """clone neg sum mean convert_element_type cumsum gather index _unsafe_index rev
        convolution_backward avg_pool2d_backward _cdist_backward"""
    ): (all, (0,)),
    Group("add sub slice_scatter select_scatter"): (all, (0, 1)),
    Group("where"): (all, (1, 2)),
    Group("constant_pad_nd index_put _unsafe_index_put"): (all, (0, 2)),
    Group("scatter scatter_add index_add"): (all, (0, 3)),
    Group("mul mm bmm"): (any, (0, 1)),
    Group("div"): (any, (0,)),
}
# `axes.rules` has a rule for each of the next groups. These work along `dim`, and keep the rank.
ALONG_DIMENSIONS = Group(
    """slice slice_scatter cat rev flip cumsum cumprod cummax cummin logcumsumexp sort topk _softmax
    _log_softmax"""
)
DROPPING_DIMENSIONS = Group(
    "sum mean amax amin max min argmax argmin any prod var var_mean kthvalue select"
)
# Each sample of a batch goes by itself.
ALONG_BATCH = Group(
    """avg_pool2d avg_pool2d_backward _adaptive_avg_pool2d _adaptive_avg_pool2d_backward
    _low_memory_max_pool_with_offsets _low_memory_max_pool_offsets_to_indices
    max_pool2d_with_indices_backward""",
    CONVOLUTION_KERNELS,
)
# In Dynamo's graph, these tell that no axis runs through a stretch.
NEVER_TILED = Group("batch_norm lstm gru rnn_tanh rnn_relu", ATTENTION)
CHANGING_SHAPE = Group("squeeze unsqueeze", RESHAPES)
SELECTING_PARTS = Group("slice index")
JOINING_PARTS = Group("slice_scatter cat index_put")
