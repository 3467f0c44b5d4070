"""Writes before backward that eager mode and stock Inductor both allow."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxpasses

from ..helpers import check_backend, leaves, remarks


def gradients(*modules):
    return [p.grad for module in modules for p in module.parameters() if p.requires_grad]


def codebook_updated_through_data(compiled):
    codebook, encoder = nn.Embedding(16, 64).requires_grad_(False), nn.Linear(64, 64)
    loss = compiled(lambda x, codes: (encoder(x) * codebook(codes)).sin().sum())
    out = loss(torch.randn(128, 64), torch.randint(16, (128,)))
    codebook.weight.data.mul_(0.5)
    out.backward()
    return gradients(encoder)


def input_refilled_between_two_forwards(compiled):
    layer, x = nn.Linear(64, 8), torch.empty(128, 64)
    loss, total = compiled(lambda x: layer((x - 0.5) / 0.25).square().sum()), 0
    for _ in range(2):
        x.data.copy_(torch.rand(128, 64))
        total = total + loss(x)
    total.backward()
    return gradients(layer)


def residual_added_in_place(compiled):
    first, block = nn.Linear(64, 64), nn.Sequential(nn.ReLU(), nn.Linear(64, 64))
    x = first(torch.randn(128, 64))
    x += compiled(block)(x)
    x.square().sum().backward()
    return gradients(first, block)


def output_written_in_place(compiled):
    first, second = nn.Linear(64, 64), nn.Linear(64, 64)

    def both(x):
        y = first(x)
        return y, second(y.relu())

    y, z = compiled(both)(torch.randn(128, 64))
    (y.neg_().sum() + z.square().sum()).backward()
    return gradients(first, second)


def norm_updated_through_data(compiled):
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64))
    out = compiled(model)(torch.randn(128, 64))
    model[1].bias.data.add_(1)
    model[1].weight.data.mul_(2)
    out.square().sum().backward()
    return gradients(model)


def statistics_updated_by_a_second_forward(compiled):
    norm, first, second = nn.BatchNorm1d(64), nn.Linear(64, 64), nn.Linear(64, 64)
    out = compiled(lambda x: second((first(x) - norm.running_mean).tanh()))(torch.randn(128, 64))
    norm(torch.randn(128, 64) + 20)
    out.square().sum().backward()
    return gradients(first, second)


def queue_under_autocast(compiled, is_refilled_inside):
    encoder = nn.Linear(32, 32)
    encoder.register_buffer("queue", torch.randn(64, 32))

    def loss(x):
        with torch.autocast(x.device.type, torch.bfloat16):
            scores = encoder(x) @ encoder.queue.T
        if is_refilled_inside:
            encoder.queue.copy_(x)
        return scores.float().sum()

    out = compiled(loss)(torch.randn(64, 32))
    encoder.queue.neg_()
    out.backward()
    return gradients(encoder)


def critic_stepped_under_autocast(compiled, fused):
    generator = nn.Linear(16, 32)
    critic = nn.Sequential(nn.Linear(32, 256), nn.LeakyReLU(), nn.Linear(256, 256))
    x = generator(torch.randn(64, 16))
    with torch.autocast(x.device.type, torch.bfloat16):
        loss = compiled(critic)(x).float().square().mean()
    loss.backward(inputs=[*critic.parameters()], retain_graph=True)
    torch.optim.Adam(critic.parameters(), 0.1, fused=fused).step()
    loss.backward(inputs=[*generator.parameters()])
    return gradients(generator)


def head_averaged_under_autocast(compiled):
    def both(x, labels):
        with torch.autocast(x.device.type, torch.bfloat16):
            logits = head(encoder(x))
        return F.cross_entropy(logits.float(), labels), logits

    encoder, head = nn.Linear(32, 32), nn.Linear(32, 9000, bias=False)
    loss, logits = compiled(both)(torch.randn(512, 32), torch.randint(9000, (512,)))
    head.weight.data.neg_()
    (loss + 100 * logits.float().square().mean()).backward()
    return gradients(encoder, head)


def output_that_only_stock_rebuilds_from(compiled):
    def both(x):
        y = x * x.data.cos()
        z = y.masked_fill(x > 0.5, 0)
        return y, layer(z * z.data.cos() * z).sum()

    layer = nn.Linear(64, 64)
    y, loss = compiled(both)(*leaves((128, 64)))
    y.data.neg_()
    loss.backward()
    return gradients(layer)


CASES = {
    case.__name__: case
    for case in (
        codebook_updated_through_data,
        input_refilled_between_two_forwards,
        residual_added_in_place,
        output_written_in_place,
        norm_updated_through_data,
        statistics_updated_by_a_second_forward,
        head_averaged_under_autocast,
        output_that_only_stock_rebuilds_from,
    )
}
CASES["critic_under_autocast"] = functools.partial(critic_stepped_under_autocast, fused=False)
CASES["fused_under_autocast"] = functools.partial(critic_stepped_under_autocast, fused=True)
CASES["queue_refilled_inside"] = functools.partial(queue_under_autocast, is_refilled_inside=True)
CASES["queue_refilled_after"] = functools.partial(queue_under_autocast, is_refilled_inside=False)


def check_against_eager(name, compiler):
    def results(compiled):
        torch.manual_seed(0)
        return torch.cat([gradient.flatten() for gradient in CASES[name](compiled)])

    expected = results(lambda function: function)
    actual = results(functools.partial(torch.compile, backend=fxpasses.Backend(None, compiler)))
    tolerance = 1e-2 if "queue" in name or "autocast" in name else 1e-5
    assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("name", CASES)
def test_the_gradients_are_eagers(name):
    check_against_eager(name, "eager")


@pytest.mark.inductor
@pytest.mark.parametrize("name", ["norm_updated_through_data", "output_written_in_place"])
def test_inductor_keeps_the_private_copies(name):
    check_against_eager(name, "inductor")


def test_a_private_copy_of_a_small_tensor_still_lets_a_large_one_be_rebuilt():
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64))
    report = check_backend(model, leaves((128, 64)))
    assert "1" in {remark.module for remark in remarks(report, "RecomputeCheapActivations")}
    (graph,) = report.graphs
    assert [(t.nbytes, "private copy" in t.fate) for t in graph.copies_after] == [(256, True)] * 2


def test_an_input_that_stock_rebuilds_from_is_not_copied():
    report = check_backend(lambda x: F.gelu((x * 2).sin().cos()), leaves((128, 64)))
    assert report.held_bytes_after == report.held_bytes_before == 0


def test_checkpointed_dropout_reads_its_input_and_no_copy():
    def model(x):
        return torch.utils.checkpoint.checkpoint(F.dropout, x, use_reentrant=False).sin()

    (graph,) = check_backend(model, leaves((128, 64))).graphs
    assert graph.copies_after == []


def test_a_second_derivative_still_raises_when_no_step_reads_a_weight(compiler):
    def model(x):
        y = (x + weight.exp()).sin()
        with torch.no_grad():
            weight.mul_(0.5)
        return y.sum()

    weight = nn.Parameter(torch.randn(8))
    loss = torch.compile(model, backend=fxpasses.Backend(compiler=compiler))(torch.randn(64, 8))
    with pytest.raises(RuntimeError, match=r"double backward|donated buffers"):
        (slope,) = torch.autograd.grad(loss, weight, create_graph=True)
        torch.autograd.grad(loss + slope.square().sum(), weight)
