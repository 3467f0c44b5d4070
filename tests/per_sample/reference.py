"""A plain loop over samples, to compare with."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import fxpasses


def squared_error(output, target):
    return (tree_leaves(output)[0].sin().sum() - target.sum()).square()


def loop(model, loss_fn, inputs, target):
    """Each sample's gradients by name, and the losses."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    losses, rows = [], []
    for i in range(len(tree_leaves((inputs, target))[0])):
        x, y = tree_map_only(torch.Tensor, lambda t, i=i: t[i : i + 1].clone(), (inputs, target))
        output = (
            model(**x) if isinstance(x, dict) else model(*x) if isinstance(x, tuple) else model(x)
        )
        losses.append(loss_fn(output, y))
        found = torch.autograd.grad(losses[-1], list(trained.values()), materialize_grads=True)
        rows.append([gradient.to_dense() for gradient in found])
    columns = map(torch.stack, zip(*rows, strict=True))
    return dict(zip(trained, columns, strict=True)), torch.stack(losses).detach()


def norms_of(gradients):
    return sum(
        g.abs().double().reshape(len(g), -1).square().sum(1) for g in gradients.values()
    ).sqrt()


def clipped(gradients, max_norm):
    weights = (max_norm / norms_of(gradients)).clamp(max=1)
    return {name: torch.tensordot(weights.to(g.dtype), g, 1) for name, g in gradients.items()}


def assert_exact(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)


def check(
    model,
    inputs,
    target=None,
    loss_fn=squared_error,
    compiler="eager",
    reference=None,
    batched=True,
):
    """Assert that both functions equal the loop in float64, and return the clipped sum's report."""
    model = model.double()
    inputs = tree_map_only(
        torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, inputs
    )
    if target is None:
        target = torch.randn(len(tree_leaves(inputs)[0]), dtype=torch.float64)
    expected, losses = loop(reference or model, loss_fn, inputs, target)
    max_norm = norms_of(expected).median().item()  # Some samples are clipped, and some are not.
    options = {"return_loss": True, "chunk_size": 3, "compiler": compiler}
    each = fxpasses.per_sample_grads(model, loss_fn, **options)
    assert_exact(each(inputs, target), (expected, losses))
    total = fxpasses.clipped_grad_sum(model, loss_fn, max_norm, **options)
    assert_exact(total(inputs, target), (clipped(expected, max_norm), losses))
    assert batched is None or is_batched(each.report) == is_batched(total.report) == batched
    return total.report


def is_batched(report):
    return all("one at a time" not in remark.reason for remark in report.remarks)
