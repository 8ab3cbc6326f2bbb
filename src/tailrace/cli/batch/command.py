"""One run, from its flags to its exit status."""

from __future__ import annotations

import asyncio
import contextlib
import sqlite3
from pathlib import Path

import click

from tailrace.cli.batch import deployment
from tailrace.cli.batch.files import OutputFiles, open_input
from tailrace.cli.batch.progress import ProgressDisplay
from tailrace.cli.batch.transfer import Transfer
from tailrace.cli.common.exits import INTERRUPTED, PARTLY_FAILED
from tailrace.cli.common.options import Values, build_settings
from tailrace.cli.common.settings import BatchSettings
from tailrace.cli.serve.supervisor import Supervisor
from tailrace.client.errors import TailraceError
from tailrace.protocol.errors import SetupError


def run(
    given: Values, source: Path, output: Path, *, gateway: click.Command, worker: click.Command
) -> int:
    try:
        with open_input(source) as lines, OutputFiles(lines, output) as ledger:
            ledger.load()
            if ledger.missing:
                _say(f"{ledger.missing:,} of {ledger.total:,} lines to run.")
                _complete(ledger, given, gateway, worker)
            return _conclude(ledger)
    except TailraceError as error:
        raise SetupError(str(error)) from None
    except sqlite3.OperationalError as error:
        raise SetupError(f"Cannot index {source}: {error}; point TMPDIR at more room") from None
    except OSError as error:
        raise SetupError(f"Cannot use {error.filename or output}: {error.strerror}") from None


def _complete(
    ledger: OutputFiles, given: Values, gateway: click.Command, worker: click.Command
) -> None:
    settings = build_settings(BatchSettings, given)
    with contextlib.ExitStack() as resources:
        url = None if settings.model else deployment.find(settings, resources)
        with Supervisor() as supervisor:
            if url is None:
                _say(f"Loading {settings.model}.")
                url = deployment.start(given, resources, supervisor, gateway=gateway, worker=worker)
            with ProgressDisplay(ledger) as display:
                asyncio.run(Transfer(ledger, display, url, settings.cell).run(supervisor))


def _conclude(ledger: OutputFiles) -> int:
    _say(f"{ledger.succeeded:,} of {ledger.total:,} lines are answered in {ledger.output}")
    if ledger.failed:
        _say(f"{ledger.failed:,} failed: see {ledger.errors}")
    if ledger.missing:
        _say(f"Interrupted. The same command runs the {ledger.missing:,} that are missing.")
        return INTERRUPTED
    ledger.finish()
    return PARTLY_FAILED if ledger.failed else 0


def _say(message: str) -> None:
    click.echo(message, err=True)
