"""The `fxpasses` command."""

import argparse
import inspect
import os
import shutil
import sys
import warnings
from collections.abc import Sequence

import torch
from tabulate import tabulate

from .. import __version__
from ..errors import FxPassesError
from ..explain import explain
from ..exported import rewrite
from ..files import check_writable
from ..passes import default_passes, pipeline_of
from ..passes.infra import Pipeline, name_of
from ..planning.budget import parse_budgets
from ..progress import progress
from ..report.data import GraphReport
from ..report.report import renderer_for
from . import archive, fit

TRUST = "Loading a .pt2 file can run code in it, as with torch.export.load. Use files you trust."
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            if not sys.warnoptions:  # torch warns of its own internals as it loads and saves.
                warnings.simplefilter("ignore")
            options.run(options)
        sys.stdout.flush()
    except FxPassesError as error:
        print(f"fxpasses: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # As in `| head`. Python would flush again on exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fxpasses",
        description="Size a training step, and inspect or rewrite exported programs.",
        epilog=TRUST,
    )
    version = f"fxpasses {__version__} (torch {torch.__version__})"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(title="commands", required=True)

    def on_program(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, epilog=TRUST)
        command.add_argument("model", help="a file from torch.export.save")
        command.add_argument(
            "--passes",
            nargs="+",
            action="extend",
            metavar="NAME",
            help="the passes to run, in order (default: all that `fxpasses passes` lists)",
        )
        return command

    command = on_program("explain", "report what the passes do, and what backward keeps")
    command.add_argument("-o", "--output", help="also save the report as .html, .json or .txt")
    command.add_argument(
        "--memory-budget", metavar="SIZE", help='plan a step within it: "8GB", "7.5 GiB" or "min"'
    )
    command.add_argument("--host-budget", metavar="SIZE", help="let it offload to so much memory")
    command.set_defaults(run=_explain)
    command = on_program("apply", "save a rewritten copy of the program")
    command.add_argument("-o", "--output", required=True, help="the .pt2 file to write")
    command.set_defaults(run=_apply)
    fit.add_command(commands)
    commands.add_parser("passes", help="list the passes").set_defaults(run=_list_passes)
    return parser


def _pipeline(options: argparse.Namespace) -> Pipeline:
    if options.passes is None:
        return pipeline_of(None)
    names = [name for group in options.passes for name in group.replace(",", " ").split()]
    known = [name_of(item) for item in default_passes()]
    for name in names or [""]:
        if name not in known:
            raise FxPassesError(f"unknown pass {name!r}; the passes are {', '.join(known)}")
    return pipeline_of(names)


def _explain(options: argparse.Namespace) -> None:
    pipeline = _pipeline(options)
    budgets = {name: getattr(options, name) for name in ("memory_budget", "host_budget")}
    parse_budgets(*budgets.values())  # Before the file is loaded.
    if options.output is not None:
        renderer_for(options.output)
        check_writable(options.output)
    with progress(f"Loading {options.model}"):
        program, _ = archive.load(options.model)
    args, kwargs = program.example_inputs or (None, None)
    with progress("Tracing forward and backward"), archive.blaming(options.model, "cannot trace"):
        report = explain(program, args, kwargs, passes=pipeline.passes, **budgets)
    if options.output is not None:
        with progress(f"Writing {options.output}"):
            report.save(options.output)
    print(report)
    if program.example_inputs is None:
        print("The file has no example inputs, so what backward keeps is unknown.", file=sys.stderr)


def _apply(options: argparse.Namespace) -> None:
    pipeline, record = _pipeline(options), GraphReport("apply")
    check_writable(options.output)
    with progress(f"Loading {options.model}"):
        program, extra_files = archive.load(options.model, whole=True)
    with progress("Rewriting"), archive.blaming(options.model, "cannot rewrite"):
        program = rewrite(program, pipeline, record)
    with progress(f"Writing {options.output}"):
        archive.save(program, extra_files, options.output)
    made = sum(remark.applied for remark in record.remarks)
    print(f"Wrote {options.output}. Rewrites: {made} made, {len(record.remarks) - made} declined.")


def _list_passes(options: argparse.Namespace) -> None:
    rows = [
        (name_of(item), item.stage, (inspect.getdoc(item) or "").partition("\n")[0])
        for item in default_passes()
    ]
    room = shutil.get_terminal_size((140, 40)).columns - max(len(row[0]) for row in rows) - 12
    widths = [None, None, max(room, 30)]
    print(tabulate(rows, ["pass", "stage", "what it does"], maxcolwidths=widths))
