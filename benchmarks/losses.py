"""Peak memory and step time of a head and its loss, beside other ways to chunk them."""

import argparse
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from .gradients import relative_error
from .loss_functions import LOSSES
from .measure import in_new_process, memory, time_ratios
from .table import Table

BATCH, LENGTH, WIDTH, CLASSES = 4, 512, 256, 32000
# With its own threshold of 8 it would leave a head of this size whole.
AUTO_CHUNKER = {"auto_chunker.enable": True, "auto_chunker.amplify_ratio_threshold": 2}


def pytorchs_own(hidden, weight, ids):
    options = torch.nn.LinearCrossEntropyOptions()
    return F.linear_cross_entropy(hidden.flatten(0, 1), weight, ids.flatten(), options=options)


def ligers_preference(hidden, weight, ids):
    from liger_kernel.chunked_loss import LigerFusedLinearDPOLoss

    return LigerFusedLinearDPOLoss(beta=0.05, use_ref_model=False)(weight, hidden, ids)[0]


def variants(name: str) -> dict[str, Callable[..., Any]]:
    loss = LOSSES[name]
    found = {
        "stock": torch.compile(loss),
        "fxpasses": torch.compile(loss, backend="fxpasses"),
        "`auto_chunker`": torch.compile(loss, options=AUTO_CHUNKER),
    }
    if name == "plain" and hasattr(F, "linear_cross_entropy"):
        found["`F.linear_cross_entropy`"] = pytorchs_own
    if name == "preference" and importlib.util.find_spec("liger_kernel"):
        found["Liger"] = ligers_preference
    return found


def compare(name: str, device: str, rounds: int) -> list[list[str]]:
    torch.manual_seed(0)
    with torch.device(device):
        leaves = torch.randn(BATCH, LENGTH, WIDTH), torch.randn(CLASSES, WIDTH) / WIDTH**0.5
        args = *(leaf.requires_grad_() for leaf in leaves), torch.randint(CLASSES, (BATCH, LENGTH))

    def step(function: Callable[..., Any]) -> list[torch.Tensor]:
        return list(torch.autograd.grad(function(*args), leaves))

    functions, peaks, expected = variants(name), {}, step(LOSSES[name])
    for variant, function in functions.items():
        if not (error := relative_error(step(function), expected)) < 1e-4:
            raise RuntimeError(f"{name}: the gradients of {variant} are off by {error:.1e}")
        peak = memory(functools.partial(function, *args), device).peak - leaves[1].nbytes
        peaks[variant] = peak / (4 * BATCH * LENGTH * CLASSES)
        for leaf in leaves:
            leaf.grad = None
    steps = {variant: functools.partial(step, function) for variant, function in functions.items()}
    times = time_ratios(steps, "stock", rounds)
    return [[f"`{name}`", each, f"{peaks[each]:.2f}", f"{times[each]:.2f}"] for each in functions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("losses", nargs="*", help=f"any of {', '.join(LOSSES)}")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    if unknown := set(options.losses) - set(LOSSES):
        parser.error(f"unknown losses {sorted(unknown)}; choose from {', '.join(LOSSES)}")
    caption = "Peaks are in logits, less the weight's gradient. Times are ratios to stock."
    table = Table(caption, ["Loss", "Variant", "Peak", "Time"])
    for name in options.losses or LOSSES:
        for row in in_new_process(compare, name, options.device, options.rounds):
            table.add(row)


if __name__ == "__main__":
    main()
