"""The commands. Each imports what it runs when it runs, so `--help` and a gateway need no torch."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from tailrace.cli.batch.choice import one_deployment
from tailrace.cli.bench.arguments import bench
from tailrace.cli.options import Values, build, given, options_for
from tailrace.cli.settings import BatchSettings, LogSettings, ServeSettings
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.errors import SetupError
from tailrace.worker.settings import WorkerSettings


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="tailrace", message="tailrace %(version)s")
def main() -> None:
    """Serve language models from a Redis queue."""


main.add_command(bench)


@main.group()
def batch() -> None:
    """Run many requests at the lowest priority."""


def command(
    *settings: type[Any], group: click.Group = main, name: str | None = None
) -> Callable[[Callable[..., None]], click.Command]:
    """Add a command that has the flags of these settings classes, beside its own parameters."""
    options = options_for(*settings, LogSettings)

    def add(run: Callable[..., None]) -> click.Command:
        @group.command(name, params=list(options))
        @functools.wraps(run)
        def invoke(**parameters: Any) -> None:
            from tailrace.protocol.diagnostics import configure_logging

            values = given({option.name: parameters.pop(option.name) for option in options})
            configure_logging(build(LogSettings, values).log_level)
            try:
                run(values, **parameters)
            except SetupError as error:
                # A message may quote a library's, and those can run over several lines.
                raise click.ClickException(" ".join(str(error).splitlines())) from None

        return invoke

    return add


@command(GatewaySettings)
def gateway(values: Values) -> None:
    """Serve the HTTP APIs, and queue their requests in Redis."""
    from tailrace.gateway.server import run

    run(build(GatewaySettings, values))


@command(WorkerSettings)
def worker(values: Values) -> None:
    """Load a model, and answer the requests queued for it."""
    if importlib.util.find_spec("torch") is None:
        raise SetupError("A worker needs PyTorch, which is missing; run `pip install torch`")
    from tailrace.worker.main import run

    run(build(WorkerSettings, values))


@command(ServeSettings, GatewaySettings, WorkerSettings)
def serve(values: Values) -> None:
    """Run a gateway, a worker and a private Redis together."""
    from tailrace.cli.serve import run

    run(values, gateway=gateway, worker=worker)


@command(BatchSettings, WorkerSettings, group=batch, name="run")
@click.argument("source", metavar="IN", type=click.Path(path_type=Path))
@click.option(
    "-o",
    "--output",
    metavar="OUT",
    required=True,
    type=click.Path(path_type=Path),
    envvar="TAILRACE_OUTPUT",
    show_envvar=True,
    help="The file for the answers. Failures go beside it, as out.errors.jsonl for out.jsonl.",
)
def batch_run(values: Values, source: Path, output: Path) -> None:
    """Answer each line of IN, an OpenAI batch file. A second run does what OUT lacks.

    It uses the deployment at --redis-url, or else the `tailrace serve` in --data-dir. With --model
    and a worker's other flags, it starts one of its own.

    The exit status is 3 if any line failed.
    """
    from tailrace.cli.batch.command import run

    context = click.get_current_context()
    typed = {
        name for name in values if context.get_parameter_source(name) is ParameterSource.COMMANDLINE
    }
    values = one_deployment(values, typed)
    context.exit(run(values, source, output, gateway=gateway, worker=worker))
