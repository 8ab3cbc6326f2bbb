"""How a command ends. Click itself gives 2 for a wrong flag."""

from __future__ import annotations

import importlib.util
from typing import Any

import click

from tailrace.cli.common.terminal import escape_controls
from tailrace.protocol.errors import SetupError

FAILED = 1
PARTLY_FAILED = 3
INTERRUPTED = 130  # As a shell reports SIGINT.


class CommandGroup(click.Group):
    """A group whose commands all end alike when they cannot start, or on Ctrl-C."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SetupError as error:
            # A message may quote a library's, and those can run over several lines.
            raise click.ClickException(escape_controls(" ".join(str(error).splitlines()))) from None
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED)  # Click's own status would be that of a failure.


def require_torch() -> None:
    """An installation that is meant only for a gateway lacks it."""
    if importlib.util.find_spec("torch") is None:
        raise SetupError("A worker needs PyTorch, which is missing; run `pip install torch`")
