"""What is under way while `make_fx` and AOTAutograd trace."""

import contextlib
import inspect
import re
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from .symbols import TORCH, load

# Whether a compiled backward is the last holder of the gradients that autograd passes to it.
HANDS_OVER_TANGENTS = TORCH >= (2, 13)


def cannot_trace(error: RuntimeError) -> bool:
    """Whether `error` says that a correct program needs real values, or cannot be batched."""
    fakes = load("fake_tensors")
    kinds = (
        *(fakes.DataDependentOutputException, fakes.DynamicOutputShapeException),
        *(fakes.UnsupportedOperatorException, fakes.UnsupportedFakeTensorException),
        *(load("GuardOnData"), NotImplementedError),
    )
    signs = r"vmap|[Bb]atching rule|[Ff]unctionaliz|fake impl|FakeTensor|tensor subclasses"
    return isinstance(error, kinds) or re.search(signs, str(error)) is not None


@contextlib.contextmanager
def without_fused_recurrence() -> Iterator[None]:
    """Have RNNs run as their matmuls. The public `flags` would reset other settings too."""
    were_enabled = torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(were_enabled[0])
        torch._C._set_cudnn_enabled(were_enabled[1])


def traced_node(tensor: torch.Tensor) -> Node | None:
    """The node that stands for `tensor` in the graph that `make_fx` is building."""
    mode = get_proxy_mode()
    slot = mode and load("get_proxy_slot")(tensor, mode.tracer, None)
    return slot.proxy.node if slot else None


def functionalized_operand() -> torch.Tensor | None:
    """From a decomposition: the first operand as the user's code holds it, with its writes."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        is_dispatch = frame.f_code.co_name == "__torch_dispatch__"
        if is_dispatch and isinstance(frame.f_locals.get("self"), load("FunctionalTensorMode")):
            operand = next(iter(frame.f_locals["args"]), None)
            return operand if isinstance(operand, torch.Tensor) else None
    return None


def in_aot_runtime() -> bool:
    """Whether the caller runs on behalf of a function that AOTAutograd compiled."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return any(name.endswith("runtime_wrappers.py") for name in files)


def user_output_indices(graph: torch.fx.Graph) -> list[int | None]:
    """For each output of AOTAutograd's graph, its index among the traced graph's outputs."""
    descriptions = graph.output_node().meta.get("desc") or ()
    return [d.idx if isinstance(d, load("PlainAOTOutput")) else None for d in descriptions]


def restore_descriptions(forward: torch.fx.Graph, joint: torch.fx.Graph, num_outputs: int) -> None:
    """The partitioner drops those of forward's outputs when it repeats a random operator."""
    known, output = joint.output_node().meta.get("desc"), forward.output_node()
    if known and "desc" not in output.meta:
        saved = len(load("pytree").tree_leaves(output.args)) - num_outputs
        output.meta["desc"] = [*known[:num_outputs], *[None] * saved]


def in_backward() -> bool:
    return load("backward_id")() != -1


def without_mode(mode: Any) -> contextlib.AbstractContextManager[Any]:
    """Take a dispatch mode off for a while, unless another has been entered since."""
    is_innermost = load("active_modes")()[-1:] == [mode]
    return load("without_innermost_mode")() if is_innermost else contextlib.nullcontext()
