"""Fine-tune all of DistilGPT-2 on Python's help pages: with gradient checkpointing, and then under
a memory budget. It needs the `models` extra, and downloads the model.
"""

import argparse
import functools
from collections.abc import Callable

import torch
from loop import print_table, train
from peak import DEVICE
from torch.utils.checkpoint import checkpoint
from trainers import pretrained_model, sequences

import fxpasses


def loss_of(model: torch.nn.Module) -> Callable[[torch.Tensor], torch.Tensor]:
    model.loss_type = "ForCausalLM"  # Left unset, it logs a warning, which breaks the graph.
    return lambda tokens: model(input_ids=tokens, labels=tokens, use_cache=False).loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory-budget", default="600MB")
    parser.add_argument("--compiler", default="inductor", choices=["inductor", "eager"])
    parser.add_argument("--length", type=int, default=512, help="tokens in a sequence")
    parser.add_argument("--layers", type=int, default=6, help="keep only the first few")
    options = parser.parse_args()
    backend = fxpasses.Backend(compiler=options.compiler, memory_budget=options.memory_budget)
    batches = torch.tensor(sequences(options.length)[:10], device=DEVICE).split(2)

    model = pretrained_model(options.layers).to(DEVICE).train()
    for block in model.transformer.h:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    rows = [train("checkpointing", loss_of(model), model.parameters(), batches)]

    model = pretrained_model(options.layers).to(DEVICE).train()
    loss = torch.compile(loss_of(model), backend=backend)  # The one line that changes.
    rows.append(train(f"fxpasses, {options.memory_budget}", loss, model.parameters(), batches))
    print_table(rows)


if __name__ == "__main__":
    main()
