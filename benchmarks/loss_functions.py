"""Losses on logits, each from hidden states, a head's weight and token ids."""

import torch.nn.functional as F


def scores_of(logits, ids):
    return logits.log_softmax(-1).gather(-1, ids.unsqueeze(-1)).squeeze(-1)


def cross_entropy(logits, ids, **options):
    return F.cross_entropy(logits.flatten(0, 1).float(), ids.flatten(), **options)


def plain(hidden, weight, ids):
    return cross_entropy(F.linear(hidden, weight), ids)


def smoothed(hidden, weight, ids):
    return cross_entropy(F.linear(hidden, weight)[:, :-1], ids[:, 1:], label_smoothing=0.1)


def capped_with_z_loss(hidden, weight, ids):
    logits = 30 * (F.linear(hidden, weight) / 30).tanh()
    return cross_entropy(logits, ids) + 1e-2 * logits.float().logsumexp(-1).square().mean()


def preference(hidden, weight, ids):
    chosen, rejected = scores_of(F.linear(hidden, weight).float(), ids).sum(-1).chunk(2)
    return -F.logsigmoid(0.05 * (chosen - rejected)).mean()


def policy_with_entropy(hidden, weight, ids):
    logits = F.linear(hidden, weight).float()
    entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)
    scores, advantage = scores_of(logits, ids), ids[:, :1] % 3 - 1.0
    return -((scores - scores.detach()).exp() * advantage + 0.01 * entropy).mean()


def distilled(hidden, weight, ids):
    student = F.linear(hidden, weight).float().log_softmax(-1)
    teacher = F.linear(hidden.detach().roll(1, 1), weight.detach()).float().softmax(-1)
    return F.kl_div(student, teacher, reduction="sum") / ids.numel()


LOSSES = {
    loss.__name__: loss
    for loss in (plain, smoothed, capped_with_z_loss, preference, policy_with_entropy, distilled)
}
