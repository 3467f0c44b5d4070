import argparse
import collections
import logging
import sys
import warnings

import torch


def operators(names):
    """The float32 OpInfos among `names`, or all of them, less those that return garbage."""
    from torch.testing._internal.common_methods_invocations import op_db

    return [
        op
        for op in op_db
        if torch.float32 in op.supported_dtypes("cpu")
        and "empty" not in op.name
        and (not names or op.full_name in names)
    ]


def attempt(function, *args):
    """(result, None), or (None, the error as text)."""
    try:
        return function(*args), None
    except Exception as error:  # noqa: BLE001 (any failure is a verdict)
        return None, f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def is_close(actual, expected):
    options = {"rtol": 1e-3, "atol": 1e-3, "equal_nan": True}
    return attempt(lambda: torch.testing.assert_close(actual, expected, **options))[1] is None


def run_command_line(sweep, description, **counts_help):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--compiler", default="eager", choices=["eager", "inductor"])
    for name, text in counts_help.items():
        parser.add_argument(f"--{name}", type=int, help=text)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    counts = collections.Counter()
    for name, verdict in sweep(**vars(options)):
        counts["FAILED" if verdict.startswith("FAILED") else verdict] += 1
        print(f"{name}: {verdict}", flush=True)
    print()
    for verdict, count in counts.most_common():
        print(f"{count:6} {verdict}")
    sys.exit("FAILED" in counts)
