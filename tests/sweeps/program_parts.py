"""What the random programs are made of. A layer takes and returns [ROWS, WIDTH]."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

ROWS, WIDTH, CLASSES = 24, 8, 40


class Part(nn.Module):
    """`body(part, x, batch)`, with random buffers and parameters of these shapes and modules."""

    def __init__(self, body, buffer=None, weight=None, **modules):
        super().__init__()
        self.body = body
        self.register_buffer("buffer", buffer and torch.randn(buffer))
        self.weight = weight and nn.Parameter(torch.randn(weight) / 2)
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x, batch):
        return self.body(self, x, batch)


def plain(make):
    return lambda: Part(lambda part, x, batch: part.inner(x), inner=make())


def function(body, **state):
    return lambda: Part(body, **state)


def linear():
    return nn.Linear(WIDTH, WIDTH)


def on_images(make):
    def body(part, x, batch):
        return part.inner(x.reshape(2, 4, 3, WIDTH)).reshape(ROWS, WIDTH)

    return lambda: Part(body, inner=make())


def refilled_queue(part, x, batch):
    scores = x @ part.buffer.T
    part.buffer.copy_(x.detach()[:WIDTH])
    return scores


def moving_average(part, x, batch):
    y = (x * (part.buffer + 1)).sin()
    part.buffer.mul_(0.5).add_(x.detach().mean(0))
    return y


def average_through_data(part, x, batch):
    y = (x + part.buffer).sin()
    part.buffer.data.sub_(x.detach().mean(0))
    return y


def weight_written_in_forward(part, x, batch):
    y = (x + part.weight.exp()).tanh()
    with torch.no_grad():
        part.weight.mul_(-0.5)
    return y


def input_written_in_forward(part, x, batch):
    y = x * (batch.extra - 1).cos()
    batch.extra.neg_()
    return y


def assigned(part, x, batch):
    kept = x.new_zeros(2, ROWS, WIDTH)
    kept[0] = x
    kept[1, :, ::2] = batch.extra[:, 1::2]
    return (kept[0] + kept[1]).sin()


def written_when_detached(part, x, batch):
    y = x * 2
    y.detach().clamp_(-1, 1)
    return y.sin()


def written_through_data(part, x, batch):
    y = x + 1
    y.data.mul_(0.5)
    return y.cos()


def embedded(part, x, batch):
    return x * F.embedding(batch.labels, part.weight)


def checkpointed(part, x, batch):
    return checkpoint(part.inner, x, use_reentrant=False)


def broken(part, x, batch):
    torch._dynamo.graph_break()
    return x.sin()


def top_k(part, x, batch):
    h = F.gelu(part.inner(x))
    return h * (h >= h.topk(3).values[:, -1:])


def above_the_median(part, x, batch):
    h = F.silu(part.inner(x))
    return (h - h.median(1, keepdim=True).values).relu()


def with_maximum(dim):
    def body(part, x, batch):
        h = F.gelu(part.inner(x))
        return h + h.amax(dim, keepdim=True)

    return lambda: Part(body, inner=linear())


def routed(part, x, batch):
    h = part.inner(x).tanh()
    return h * h.gather(1, h.argmax(1, keepdim=True))


def sharp_attention(part, x, batch):
    h = part.inner(x)
    return (h @ h.T * 8).softmax(-1) @ h


def both_softmaxes(part, x, batch):
    scores = part.inner(x) @ x.T
    return (scores.softmax(0) * scores.softmax(1)) @ x


def nearest(part, x, batch):
    squares = (part.inner(x)[:, None] - batch.extra).square().sum(-1)
    return x * (squares.amin(0) + squares.min(1).values)[:, None].tanh()


def messages(part, x, batch):
    source, target = batch.labels.repeat(8) % ROWS, torch.arange(8 * ROWS) // 8
    return x.index_add(0, target, part.inner(x[source] * x[target]).tanh().to(x.dtype))


def fused_attention(part, x, batch):
    h = part.inner(x).view(2, 1, ROWS // 2, WIDTH)
    return F.scaled_dot_product_attention(h * 2, h.flip(2), h).view(ROWS, WIDTH)


def force(part, x, batch):
    x = x if x.requires_grad else x + part.weight
    return torch.autograd.grad(part.inner(x).sum(), x, create_graph=True)[0]


def slope(part, x, batch):
    return torch.func.grad(lambda x: part.inner(x).float().sum())(x)


def tangent(part, x, batch):
    return sum(torch.func.jvp(lambda x: (x * part.weight).sin(), (x,), (x.cos(),)))


def masked_rows(part, x, batch):
    rows = part.inner(x[batch.labels % 3 > 0])
    return x + rows.sum(0) / ROWS


def smooth():
    return nn.Sequential(linear(), nn.Tanh(), linear(), nn.Tanh())


LAYERS = {
    "linear": plain(linear),
    "mlp": plain(lambda: nn.Sequential(linear(), nn.GELU(), linear())),
    "norm, linear": plain(lambda: nn.Sequential(nn.LayerNorm(WIDTH), linear())),
    "rms norm, linear": plain(lambda: nn.Sequential(nn.RMSNorm(WIDTH), linear())),
    "relu, linear": plain(lambda: nn.Sequential(nn.ReLU(), linear())),
    "leaky relu": plain(nn.LeakyReLU),
    "tanh": plain(nn.Tanh),
    "dropout": plain(lambda: nn.Dropout(0.3)),
    "batch norm": plain(lambda: nn.BatchNorm1d(WIDTH)),
    "frozen batch norm": plain(lambda: nn.BatchNorm1d(WIDTH).eval()),
    "weight norm": plain(lambda: nn.utils.parametrizations.weight_norm(linear())),
    "conv": on_images(lambda: nn.Conv2d(4, 4, 3, padding=1)),
    "conv, norm, relu": on_images(
        lambda: nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1))
    ),
    "pools": on_images(lambda: nn.Sequential(nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(3, 1, 1))),
    "abs": function(lambda part, x, batch: x.abs()),
    "normalize": function(lambda part, x, batch: (x - 0.5) / 0.25),
    "softmax": function(lambda part, x, batch: x.softmax(-1) * 4),
    "attention": function(lambda part, x, batch: F.scaled_dot_product_attention(x, x, x)),
    "bias, sin": function(lambda part, x, batch: (x + part.weight).sin(), weight=(WIDTH,)),
    "scale by a buffer": function(lambda part, x, batch: x * part.buffer.exp(), buffer=(WIDTH,)),
    "product with a buffer": function(
        lambda part, x, batch: x @ part.buffer, buffer=(WIDTH, WIDTH)
    ),
    "masked weight": function(
        lambda part, x, batch: x @ (part.weight * (part.buffer > 0)),
        buffer=(WIDTH, WIDTH),
        weight=(WIDTH, WIDTH),
    ),
    "gate by an input": function(lambda part, x, batch: x * (batch.extra * 2).sigmoid()),
    "mask by an input": function(lambda part, x, batch: x.masked_fill(batch.extra > 0.5, 0)),
    "half of an input": function(
        lambda part, x, batch: x * batch.extra[:, :1] + (x + batch.extra[:, 1:2]).sin()
    ),
    "embedding": function(embedded, weight=(CLASSES, WIDTH)),
    "straight through": function(lambda part, x, batch: x + (x.sign() - x).detach()),
    "times its data": function(lambda part, x, batch: x * x.data.cos()),
    "refilled queue": function(refilled_queue, buffer=(WIDTH, WIDTH)),
    "moving average": function(moving_average, buffer=(WIDTH,)),
    "average through data": function(average_through_data, buffer=(WIDTH,)),
    "weight written in forward": function(weight_written_in_forward, weight=(WIDTH,)),
    "input written in forward": function(input_written_in_forward),
    "assigned": function(assigned),
    "written when detached": function(written_when_detached),
    "written through data": function(written_through_data),
    "checkpoint": lambda: Part(checkpointed, inner=nn.Sequential(nn.Tanh(), linear(), nn.SiLU())),
    "graph break": function(broken),
    "top k": lambda: Part(top_k, inner=linear()),
    "above the median": lambda: Part(above_the_median, inner=linear()),
    "maximum of each row": with_maximum(1),
    "maximum of each column": with_maximum(0),
    "threshold": plain(lambda: nn.Sequential(linear(), nn.GELU(), nn.Hardshrink(0.3), linear())),
    "routed": lambda: Part(routed, inner=linear()),
    "sharp attention": lambda: Part(sharp_attention, inner=linear()),
    "both softmaxes": lambda: Part(both_softmaxes, inner=linear()),
    "nearest": lambda: Part(nearest, inner=linear()),
    "messages": lambda: Part(messages, inner=linear()),
    "wide mlp": plain(
        lambda: nn.Sequential(nn.Linear(WIDTH, 64), nn.SiLU(), nn.Dropout(), nn.Linear(64, WIDTH))
    ),
    "wide relu": plain(
        lambda: nn.Sequential(nn.Linear(WIDTH, 64), nn.ReLU(), nn.Linear(64, WIDTH))
    ),
    "fused attention": lambda: Part(fused_attention, inner=linear()),
    "force": lambda: Part(force, weight=(WIDTH,), inner=smooth()),
    "slope": lambda: Part(slope, inner=smooth()),
    "tangent": function(tangent, weight=(WIDTH,)),
    "masked rows": lambda: Part(masked_rows, inner=smooth()),
}


def stored(logits, labels, hidden):
    kept = logits.new_zeros(2, ROWS, CLASSES)
    kept[0] = logits
    return F.cross_entropy(logits, labels) + kept.square().mean()


def copied(logits, labels, hidden):
    kept = torch.zeros_like(logits)
    loss = F.cross_entropy(logits, labels)
    kept.copy_(logits)
    return loss, kept


def scaled_through_data(logits, labels, hidden):
    logits.data.div_(2)
    return F.cross_entropy(logits, labels)


def scaled_after_the_loss(logits, labels, hidden):
    loss = F.cross_entropy(logits.float(), labels)
    logits.detach().mul_(2)
    return loss, logits


def loss_assigned(logits, labels, hidden):
    losses = hidden.new_zeros(2)
    losses[1] = F.cross_entropy(logits, labels)
    return losses


def labels_written(logits, labels, hidden):
    labels = labels.clone()
    labels[::3] = -100
    return F.cross_entropy(logits, labels)


# From a head's logits, the labels and the head's input to the program's results.
LOSSES = {
    "plain": lambda logits, labels, hidden: F.cross_entropy(logits, labels),
    "sum": lambda logits, labels, hidden: F.cross_entropy(logits.float(), labels, reduction="sum"),
    "shifted": lambda logits, labels, hidden: F.cross_entropy(logits[:-1], labels[1:]),
    "logits returned": lambda logits, labels, hidden: (F.cross_entropy(logits, labels), logits),
    "logits detached": lambda logits, labels, hidden: (
        F.cross_entropy(logits, labels),
        logits.detach(),
    ),
    "hidden written": lambda logits, labels, hidden: (
        F.cross_entropy(logits, labels),
        logits,
        hidden.mul_(3),
    ),
    "only logged": lambda logits, labels, hidden: (
        F.cross_entropy(logits, labels).detach(),
        hidden.sin(),
    ),
    "two losses": lambda logits, labels, hidden: (
        F.cross_entropy(logits, labels) + F.cross_entropy(logits[1:], labels[:-1])
    ),
    "with accuracy": lambda logits, labels, hidden: (
        F.cross_entropy(logits, labels),
        logits.argmax(-1) == labels,
    ),
    "smoothed and capped": lambda logits, labels, hidden: F.cross_entropy(
        logits.tanh() * 3, labels, label_smoothing=0.1
    ),
    "capped logits returned": lambda logits, labels, hidden: (
        F.cross_entropy(capped := logits.tanh() * 3, labels),
        capped,
    ),
    "for each row": lambda logits, labels, hidden: F.cross_entropy(
        logits, labels, reduction="none"
    ),
    "preference": lambda logits, labels, hidden: F.logsigmoid(
        logits.log_softmax(-1).gather(1, labels[:, None]).view(2, -1).mean(1).diff()
    ),
    "entropy": lambda logits, labels, hidden: (
        (logits.softmax(-1) * logits.log_softmax(-1))[::2].sum(-1) * hidden[::2, 0]
    ),
    "margin to the best": lambda logits, labels, hidden: F.softplus(
        logits.amax(1) - logits.gather(1, labels[:, None])[:, 0]
    ).mean(),
    "best classes": lambda logits, labels, hidden: (
        (logits * (logits >= logits.topk(5).values[:, -1:])).logsumexp(1).mean().square()
    ),
    "stored": stored,
    "copied": copied,
    "scaled through data": scaled_through_data,
    "scaled after the loss": scaled_after_the_loss,
    "loss assigned": loss_assigned,
    "labels written": labels_written,
}
