"""The `fit` command: its options, and its answer as text."""

import argparse
import re
from typing import Any

from tabulate import tabulate

from ..errors import FxPassesError
from ..fit import MOST_ROWS, Answer, Reach, fit
from ..fit.model import DTYPES, MOST_POSITIONS, OPTIMIZERS, Job
from ..planning.budget import format_bytes, parse_budget
from .archive import blaming

SUMMARY = "tell whether a language model trains on a card, from its config alone"


def add_command(commands: Any) -> None:
    command = commands.add_parser("fit", help=SUMMARY, description=SUMMARY)
    command.add_argument("model", help="a name on Hugging Face's Hub, a folder or a config.json")
    command.add_argument("--card", required=True, type=_size, metavar="SIZE", help="as in 24GB")
    command.add_argument("--host", type=_size, metavar="SIZE", help="memory to offload to")
    command.add_argument("--tokens", type=_count, default=2048, help="in a row (default: 2048)")
    command.add_argument("--batch", type=_count, default=1, help="rows in a step (default: 1)")
    command.add_argument("--lora", type=_count, metavar="RANK", help="train adapters alone")
    command.add_argument("--dtype", choices=DTYPES, default=DTYPES[0], help="of the weights")
    command.add_argument("--optimizer", choices=OPTIMIZERS, default=OPTIMIZERS[0], type=str.lower)
    command.set_defaults(run=_run)


def _size(text: str) -> int:
    try:
        size = parse_budget(text)
    except FxPassesError:
        size = None
    if not isinstance(size, int):
        raise argparse.ArgumentTypeError(
            f"{text!r} is no size with a unit, such as 24GB or 22.5GiB"
        )
    return size


def _count(text: str) -> int:
    """As people write lengths: 8192, 8,192 or 8k."""
    match = re.fullmatch(r"(\d{1,3}(?:[,_]\d{3})+|\d{1,9})\s*(k?)", text.strip().lower())
    count = int(re.sub("[,_]", "", match[1])) * (1024 if match[2] else 1) if match else 0
    if not 0 < count <= MOST_POSITIONS:
        raise argparse.ArgumentTypeError(
            f"{text!r} is no whole number from 1 to {MOST_POSITIONS:,}"
        )
    return count


def _run(options: argparse.Namespace) -> None:
    job = Job(
        options.model, options.tokens, options.batch, options.lora, options.dtype, options.optimizer
    )
    with blaming(job.model, "cannot size"):
        answer = fit(job, options.card, options.host)
    print(_text(answer, job, options.card))


def _text(answer: Answer, job: Job, card: int) -> str:
    def column(reach: Reach) -> list[str]:
        at_limit = " (the model's limit)" * (reach.longest_sequence >= answer.most_tokens)
        return [
            "yes" if reach.peak <= answer.room else "no",
            format_bytes(reach.peak),
            f"{reach.longest_sequence:,}{at_limit}" if reach.longest_sequence else "none",
            f"{reach.largest_batch:,}{'+' * (reach.largest_batch == MOST_ROWS)}"
            if reach.largest_batch
            else "none",
        ]

    labels = [
        f"{job.batch} x {job.tokens:,} tokens fit",
        "Least that this step takes",
        f"Longest sequence at batch {job.batch}",
        f"Largest batch at {job.tokens:,} tokens",
    ]
    rows = zip(labels, column(answer.ours), column(answer.checkpointing), strict=True)
    lines = [
        f"Weights take {format_bytes(answer.weights)}, gradients {format_bytes(answer.gradients)} "
        f"and the optimizer's state {format_bytes(answer.optimizer_state)}.",
        f"Of the card's {format_bytes(card)}, that leaves {format_bytes(answer.room)} for a step, "
        "after CUDA's and the allocator's share.",
        "",
        tabulate(rows, ["", "fxpasses", "checkpointing"], disable_numparse=True),
        "",
    ]
    if answer.time is not None:
        lines.append(
            f"The fastest plan that fits takes {answer.time:.2f} of the time with no limit."
        )
    if answer.offloaded:
        lines.append(f"It offloads {format_bytes(answer.offloaded)} to the host.")
    return "\n".join([*lines, "These are estimates from the meta device. Nothing ran on a GPU."])
