"""Programs whose views fail somewhere. Each case returns (function, reference, arguments)."""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from .helpers import leaves

BACKEND, GUARDED = {}, {}


def case(*tables):
    def register(build):
        for table in tables:
            table[build.__name__] = build
        return build

    return register


class Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        rows = grad.view(-1, grad.size(-1))
        return grad @ weight.t(), x.view(-1, x.size(-1)).t() @ rows


def projecting(model, *shapes):
    """`model` takes the projection to use: the fragile one, or matmul for the reference."""
    return (
        lambda *args: model(Project.apply, *args),
        lambda *args: model(torch.matmul, *args),
        leaves((2, 3, 4), (4, 5), *shapes),
    )


def swap(x):
    return x.transpose(0, 1).contiguous()


def with_backward(backward):
    """The identity, with a hand-written backward."""

    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return backward(grad)

    return Identity.apply


def on_swapped_gradient(backward):
    """`backward` gets a transposed gradient. The reference hands it a contiguous one."""
    fragile = with_backward(backward)
    sturdy = with_backward(lambda grad: backward(grad.contiguous()))
    return lambda x: swap(fragile(x)), lambda x: swap(sturdy(x)), leaves((2, 3, 4))


@case(BACKEND)
def transposed_gradient():
    return projecting(lambda project, x, w: swap(project(x, w)))


@case(BACKEND)
def expanded_gradient():
    return projecting(lambda project, x, w: project(x, w).sum(dim=1))


@case(BACKEND)
def guessed_gradient_layout():
    return projecting(lambda project, x, w, skip: skip.transpose(0, 1) + project(x, w), (3, 2, 5))


@case(BACKEND)
def inside_checkpoint():
    return projecting(
        lambda project, x, w: checkpoint(
            lambda x: swap(project(x, w)).sin(), x, use_reentrant=False
        )
    )


@case(BACKEND)
def channels_last_gradient():
    gain = with_backward(lambda grad: grad * grad.view(-1)[7])
    sturdy = with_backward(lambda grad: grad * grad.reshape(-1)[7])

    def model(x, kernel, scale=gain):
        return F.conv2d(scale(x).contiguous(memory_format=torch.channels_last), kernel)

    return model, lambda *args: model(*args, sturdy), leaves((2, 4, 5, 5), (3, 4, 3, 3))


@case(BACKEND)
def spelled_view_as():
    return on_swapped_gradient(lambda g: g.view_as(g.flatten(0, 1)).cumsum(0).view(g.shape))


@case(BACKEND)
def spelled_with_keyword():
    return on_swapped_gradient(lambda g: g * g.view(size=(-1, g.size(-1))).sum(0))


@case(BACKEND)
def spelled_view_copy():
    return on_swapped_gradient(lambda g: g * torch.view_copy(g, (6, 4)).sum(0))


@case(BACKEND)
def spelled_unflatten():
    return on_swapped_gradient(lambda g: g.view(-1).unflatten(0, (2, 3, 4)) * 2)


@case(BACKEND)
def spelled_view_as_complex():
    def model(x, scale):
        return scale(x).transpose(1, 2).contiguous()

    fragile = with_backward(lambda g: g * torch.view_as_complex(g).abs()[..., None])
    sturdy = with_backward(lambda g: g * g.norm(dim=-1, keepdim=True))
    return lambda x: model(x, fragile), lambda x: model(x, sturdy), leaves((4, 3, 2))


@case(BACKEND)
def write_through_view_in_backward():
    def clip(grad):
        clipped = grad.clone()
        clipped.view(-1).clamp_(-0.5, 0.5)
        return clipped

    return on_swapped_gradient(clip)


@case(BACKEND)
def write_to_base_in_backward():
    def double(grad):
        base = grad.clone()
        flat = base.view(-1)
        base.mul_(2)
        return flat.view(grad.shape) + 0

    return on_swapped_gradient(double)


@torch.library.custom_op("view_cases::add_bias", mutates_args=())
def add_bias(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return x + bias


def add_bias_backward(ctx, grad):
    return grad, grad.view(-1, grad.size(-1)).sum(0)


add_bias.register_fake(lambda x, bias: torch.empty_like(x))
add_bias.register_autograd(add_bias_backward)


@case(BACKEND)
def custom_operator():
    return lambda x, b: swap(add_bias(x, b)), lambda x, b: swap(x + b), leaves((2, 3, 4), 4)


@case(BACKEND)
def inside_cond():
    def model(x, b, add=add_bias):
        return torch.cond(b.sum() < 99, lambda: swap(add(x, b)), lambda: swap(x * b))

    return model, lambda x, b: swap(x + b), leaves((2, 3, 4), 4)


@case(BACKEND)
def inside_nested_region():
    region = torch.compiler.nested_compile_region(lambda x, b: swap(add_bias(x, b)))
    return lambda x, b: region(x, b).sin(), lambda x, b: swap(x + b).sin(), leaves((2, 3, 4), 4)


@case(BACKEND)
def tensor_hook():
    def normalise(grad):
        return grad / grad.view(grad.size(0), -1).norm(dim=1)[:, None, None]

    def model(x, hook=normalise):
        hidden = x.tanh()
        hidden.register_hook(hook)
        return hidden.transpose(1, 2).contiguous()

    return model, lambda x: model(x, lambda g: normalise(g.contiguous())), leaves((2, 3, 4))


def selecting(model, requires_grad=True):
    """Eager's `index_select` is contiguous, but its decomposition stays channels-last."""

    def function(image, keep):
        return model(image.index_select(1, keep))

    image = torch.randn(2, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    return function, function, (image.requires_grad_(requires_grad), torch.tensor([0, 2, 3]))


@case(BACKEND)
def after_index_select():
    return selecting(lambda features: features.view(features.size(0), -1).tanh())


@case(BACKEND)
def write_after_index_select():
    def model(features):
        features.view(2, -1)[:, :3] = 0
        return features * 2

    return selecting(model)


def write_after_break(features):
    flat = features.view(2, -1)
    torch._dynamo.graph_break()
    flat[:, :3] = 0
    return features * 2


@case(BACKEND)
def write_after_graph_break():
    return selecting(write_after_break, requires_grad=False)


@case(BACKEND)
def write_after_graph_break_with_gradients():
    return selecting(write_after_break)


@case(BACKEND)
def two_views_leave_the_graph():
    def model(features):
        first, second = features.view(2, -1)[:, 1:], features.view(-1)
        torch._dynamo.graph_break()
        first.mul_(3)
        return second + 1

    return selecting(model, requires_grad=False)


@case(GUARDED if torch.__version__ < "2.12" else BACKEND)
def view_copy_of_expanded():
    def model(row):
        return torch.view_copy(row.expand(3, -1), (2, 6)).tanh()

    return model, model, leaves(4)


@case(BACKEND)
def kernel_view_after_convolution():
    def model(x, kernel):
        return torch.linalg.matrix_exp(F.conv2d(x, kernel / 9, padding=1))

    return model, model, leaves((2, 4, 3, 3), (6, 4, 3, 3))


@case(BACKEND)
def view_dtype():
    def model(x):
        bits = x.detach().view(torch.int32) & -65536
        return x + (bits.view(dtype=x.dtype) - x.detach())

    return model, model, (torch.randn(3, 4).t().requires_grad_(),)


@case(GUARDED)
def backward_with_graph_break():
    def branching(grad):
        return grad * grad.view(-1)[5] if grad.isfinite().all() else grad

    return on_swapped_gradient(branching)


@case(GUARDED)
def gradient_traced_with_output_layout():
    gain = with_backward(lambda grad: grad * grad.view(-1)[5])
    sturdy = with_backward(lambda grad: grad * grad.reshape(-1)[5])
    return (
        lambda x: gain(x.transpose(0, 1)) * 2,
        lambda x: sturdy(x.transpose(0, 1)) * 2,
        leaves((2, 3, 4)),
    )


@case(GUARDED)
def saved_input_is_transposed():
    return projecting(lambda project, x, w: project(x.transpose(0, 1), w))


@case(GUARDED)
def exported_with_contiguous_dropped():
    class Tokens(torch.nn.Module):
        def forward(self, x):
            return x.contiguous().view(-1, 4).tanh()

    program = torch.export.export(Tokens(), (torch.zeros(2, 3, 4),))
    return program.module(), Tokens(), (torch.randn(3, 2, 4).transpose(0, 1).requires_grad_(),)


def normalising(model):
    """Traced batch norm keeps its input's transposed strides. Eager's does not."""

    def function(frames):
        return model(F.batch_norm(frames.transpose(1, 2), None, None, training=True))

    return function, function, leaves((2, 5, 4))


@case(GUARDED)
def after_batch_norm():
    return normalising(lambda features: features.view(features.size(0), -1).tanh())


@case(GUARDED)
def write_after_batch_norm_and_graph_break():
    return normalising(lambda features: write_after_break(features * 2))
