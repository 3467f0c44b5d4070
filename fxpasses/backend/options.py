"""Checking what the user passes to the backend."""

import difflib
from collections.abc import Mapping
from typing import Any

from .. import _torch
from ..errors import FxPassesError
from ..planning.budget import Budget

COMPILERS = ("inductor", "eager")
BUDGET, HOST_BUDGET = "memory_budget", "host_budget"


def check_compiler(compiler: object) -> None:
    if compiler not in COMPILERS:
        raise FxPassesError(f"unknown compiler {compiler!r}; use {' or '.join(COMPILERS)}")


def budgets_among(
    options: Mapping[str, Any] | None, defaults: tuple[object, object]
) -> tuple[tuple[object, object], dict[str, Any]]:
    """The two budgets as they were given, and the options that are left for Inductor."""
    others = {str(name).replace("-", "_"): value for name, value in (options or {}).items()}
    return (others.pop(BUDGET, defaults[0]), others.pop(HOST_BUDGET, defaults[1])), others


def check_budget_can_hold(budget: Budget | None, settings: Mapping[str, Any]) -> None:
    if budget is None:
        return
    if _torch.inductor.setting(settings, "triton.cudagraphs"):
        raise FxPassesError(f"{BUDGET} cannot free what a CUDA graph holds; use the default mode")
    if _torch.dynamo_config.compiled_autograd:
        raise FxPassesError(f"{BUDGET} chooses backward's code, so compiled autograd must be off")


def inductor_settings(mode: str | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The config that `torch.compile` would give stock Inductor."""
    modes = _torch.list_mode_options()
    if mode is not None and mode not in modes:
        raise FxPassesError(f"unknown mode {mode!r}; use one of {', '.join(modes)}")
    known = _torch.inductor_config.get_config_copy() if options else {}
    for name in options or ():
        if str(name).replace("-", "_") not in known:
            close = difflib.get_close_matches(str(name), [BUDGET, HOST_BUDGET, *known])
            raise FxPassesError(
                f"unknown option {name!r}; options are {BUDGET}, {HOST_BUDGET} and Inductor's, "
                "which torch._inductor.list_options() lists"
                + (f". Did you mean {' or '.join(close)}?" if close else "")
            )
    try:
        return _torch.InductorOptions(mode, options, None).config
    except RuntimeError as error:  # A value of the wrong type.
        raise FxPassesError(f"bad option: {error}") from error


def own_partitioner(settings: Mapping[str, Any]) -> Any:
    """The user's `custom_partitioner_fn`, or None."""
    given = _torch.inductor.setting(settings, "custom_partitioner_fn")
    if given is not None and not isinstance(given, _torch.CustomPartitionerFn):
        raise FxPassesError(f"custom_partitioner_fn must be a CustomPartitionerFn, not {given!r}")
    return given
