"""Fine-tune DistilGPT-2 beside eager mode. Needs the `models` extra, and downloads the model."""

import copy

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
TEXT = "A view shares memory with its base, so a write to one shows in the other. " * 64

tokens = (
    AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids[0, :1024].view(8, 128)
)
# Without dropout the two runs can be compared step by step.
eager = AutoModelForCausalLM.from_pretrained(
    NAME, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0
).train()
eager.loss_type = (
    "ForCausalLM"  # Left unset, it makes transformers log a warning and break the graph.
)
ours = copy.deepcopy(eager)
ours.compile(backend="fxpasses")

optimizers = {model: torch.optim.AdamW(model.parameters(), lr=5e-5) for model in (eager, ours)}
for step in range(5):
    losses = []
    for model, optimizer in optimizers.items():
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(f"step {step}: eager {losses[0]:.5f}, fxpasses {losses[1]:.5f}")
    torch.testing.assert_close(*losses, rtol=1e-3, atol=1e-4)
