"""Train DistilGPT-2 with DPO, beside eager. Needs the `models` extra, and downloads the model."""

import argparse
import copy
from collections.abc import Callable

import torch
from peak import DEVICE, peak_mib
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import fxpasses

NAME = "distilbert/distilgpt2"
CHOSEN = ["Thank you for asking. Here is what I found. ", "I am not sure, so let me check. "]
REJECTED = ["Look it up yourself, I have no time for it. ", "It is obvious, and I never err. "]
BETA, LENGTH = 0.1, 256


def scores(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    """Each sequence's log-probability, written as if logits cost nothing."""
    logits = model(input_ids=tokens, use_cache=False).logits[:, :-1]
    return logits.log_softmax(-1).gather(-1, tokens[:, 1:, None]).sum((1, 2))


def dpo_loss(model: nn.Module, tokens: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    chosen, rejected = (scores(model, tokens) - reference).chunk(2)
    return -nn.functional.logsigmoid(BETA * (chosen - rejected)).mean()


def train(name: str, loss_of: Callable[..., torch.Tensor]) -> None:
    def step() -> None:
        loss = loss_of(model, tokens, reference)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    model, losses = copy.deepcopy(pretrained), []
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    step()
    print(f"{name:10} peak {peak_mib(step):5.0f} MiB, loss {losses[0]:.4f} -> {losses[-1]:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiler", default="inductor", choices=["inductor", "eager"])
    backend = fxpasses.Backend(compiler=parser.parse_args().compiler)
    texts = [text * LENGTH for text in CHOSEN + REJECTED]
    encode = AutoTokenizer.from_pretrained(NAME)
    tokens = encode(texts, max_length=LENGTH, truncation=True, return_tensors="pt").input_ids
    # Dropout stays off, as is usual for DPO.
    pretrained, tokens = AutoModelForCausalLM.from_pretrained(NAME).to(DEVICE), tokens.to(DEVICE)
    with torch.no_grad():
        reference = scores(pretrained, tokens)
    train("eager", dpo_loss)
    train("fxpasses", torch.compile(dpo_loss, backend=backend))
