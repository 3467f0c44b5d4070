"""A user's own kernel, in the two ways that one is given a gradient."""

import torch
import triton
import triton.language as tl
from torch.library import triton_op, wrap_triton

BLOCK = 256


@triton.jit
def exponential_kernel(source, result, size: tl.constexpr):
    offsets = tl.program_id(0) * size + tl.arange(0, size)
    tl.store(result + offsets, tl.exp(tl.load(source + offsets)))


def launch(kernel, x):
    result = torch.empty_like(x)
    kernel[(x.numel() // BLOCK,)](x, result, BLOCK)
    return result


def keep_result(ctx, inputs, output):
    ctx.save_for_backward(output)


def gradient(ctx, incoming):
    return incoming * ctx.saved_tensors[0]


class Exponential(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = launch(exponential_kernel, x)
        ctx.save_for_backward(result)
        return result

    backward = staticmethod(gradient)


@triton_op("fxpasses_tests::exponential", mutates_args=())
def exponential_operator(x: torch.Tensor) -> torch.Tensor:
    return launch(wrap_triton(exponential_kernel), x)


exponential_operator.register_autograd(gradient, setup_context=keep_result)
