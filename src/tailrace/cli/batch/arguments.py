"""Choosing between a running deployment and one of the run's own."""

from __future__ import annotations

import click

from tailrace.cli.common.flags import FLAGS
from tailrace.cli.common.options import Values

_RUNNING = {"redis_url", "data_dir"}
_EITHER = {"cell", "log_level"}


def choose_deployment(values: Values, typed: set[str]) -> Values:
    """Drop the variables that the typed flags overrule. A shell may have set them for `serve`."""
    running, own = typed & _RUNNING, typed - _RUNNING - _EITHER
    if running and own:
        raise click.UsageError(
            f"{_name(running)} names a running deployment, and {_name(own)} is for one that this "
            "command starts; give only one of them"
        )
    if own and "model" not in values:
        raise click.UsageError(f"{_name(own)} needs --model")
    if own or ("model" in values and not running and "redis_url" not in values):
        return {name: value for name, value in values.items() if name not in _RUNNING}
    kept = _EITHER | (running or _RUNNING)
    return {name: value for name, value in values.items() if name in kept}


def _name(fields: set[str]) -> str:
    return next(f"--{flag.name}" for flag in FLAGS if flag.field in fields)
