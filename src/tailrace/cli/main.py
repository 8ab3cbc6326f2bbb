"""The commands. Each imports what it runs when it runs, so `--help` and a gateway need no torch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

from tailrace.cli.bench.arguments import bench
from tailrace.cli.chat.arguments import chat
from tailrace.cli.common import options
from tailrace.cli.common.exits import CommandGroup, require_torch
from tailrace.cli.common.flags import NO_DISK_CACHE
from tailrace.cli.common.options import Values, build_settings
from tailrace.cli.common.settings import BatchSettings, LogSettings, ServeSettings
from tailrace.cli.fleet.arguments import dead, drain, retire, status, usage
from tailrace.cli.serve.arguments import ServeCommand, ServePlan
from tailrace.gateway.settings import GatewaySettings
from tailrace.worker.settings import WorkerSettings

SHELLS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}


@click.group(
    cls=CommandGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="tailrace", message="tailrace %(version)s")
def main() -> None:
    """Serve language models from a Redis queue.

    Start with `tailrace serve`, and then `tailrace chat`. If something is wrong, `tailrace doctor`
    and `tailrace status` say what.
    """


for each in (bench, status, usage, drain, retire, dead, chat):
    main.add_command(each)


@main.group()
def batch() -> None:
    """Run many requests at the lowest priority."""


def command(
    *settings: type[Any],
    group: click.Group = main,
    name: str | None = None,
    cls: type[click.Command] = options.GroupedCommand,
) -> Callable[[Callable[..., None]], click.Command]:
    """Add a command that has the flags of these settings classes, beside its own parameters."""
    flags = options.options_for(*settings, LogSettings)

    def add(run: Callable[..., None]) -> click.Command:
        @group.command(name, cls=cls, params=list(flags))
        @functools.wraps(run)
        def invoke(**parameters: Any) -> None:
            from tailrace.logs import configure_logging

            values = options.given({flag.name: parameters.pop(flag.name) for flag in flags})
            level = build_settings(LogSettings, values).log_level
            configure_logging(level, log_prompts=values.get("log_prompts", False))
            run(values, **parameters)

        return invoke

    return add


@command(GatewaySettings)
def gateway(values: Values) -> None:
    """Serve the HTTP APIs, and queue their requests in Redis."""
    from tailrace.logs import capture_output
    from tailrace.protocol.tracing.export import exporting_spans
    from tailrace.version import version

    with capture_output(), exporting_spans("tailrace-gateway", version()):
        from tailrace.gateway.http.processes import GatewayProcess

        settings, process = build_settings(GatewaySettings, values), GatewayProcess.inherited()
        if settings.processes > 1 and not process:
            from tailrace.cli.serve.processes import run as supervise

            supervise(values)
        else:
            from tailrace.gateway.server import run

            run(settings, process)


@command(WorkerSettings)
def worker(values: Values) -> None:
    """Load a model, and answer the requests queued for it."""
    from tailrace.logs import capture_output
    from tailrace.protocol.tracing.export import exporting_spans
    from tailrace.version import version

    if "disk_cache_size" in values and "disk_cache" not in values:
        raise click.UsageError(NO_DISK_CACHE)
    require_torch()
    with capture_output(), exporting_spans("tailrace-worker", version()):
        from tailrace.worker.main import run

        run(build_settings(WorkerSettings, values))


@command(ServeSettings, GatewaySettings, WorkerSettings, cls=ServeCommand)
def serve(values: Values, plan: ServePlan) -> None:
    """Run a gateway, a private Redis, and a worker for each MODEL.

    The flags of `vllm serve` work too.
    """
    from tailrace.cli.serve.command import run

    plan.adopt()
    run(values, plan.models)


@command(BatchSettings, WorkerSettings, group=batch, name="run")
@click.argument("source", metavar="IN", type=click.Path(path_type=Path))
@click.option(
    "-o",
    "--output",
    metavar="OUT",
    required=True,
    type=click.Path(path_type=Path),
    help="The file for the answers. Failures go beside it, as out.errors.jsonl for out.jsonl.",
)
def batch_run(values: Values, source: Path, output: Path) -> None:
    """Answer each line of IN, an OpenAI batch file. A second run does what OUT lacks.

    It uses the deployment at --redis-url, or else the `tailrace serve` in --data-dir. With --model
    and a worker's other flags, it starts one of its own.

    The exit status is 3 if any line failed.
    """
    from tailrace.cli.batch.command import run

    click.get_current_context().exit(run(values, source, output))


@command(ServeSettings, GatewaySettings, WorkerSettings, cls=ServeCommand)
@options.json_option
@click.option(
    "--check-timeout",
    type=click.IntRange(1, 10**6),
    metavar="SECONDS",
    default=120,
    show_default=True,
    help="How long a check may take. One that compiles GPU kernels gets half an hour more.",
)
def doctor(values: Values, plan: ServePlan, as_json: bool, check_timeout: int) -> None:
    """Check this machine, and give a remedy for each problem.

    It takes the flags of `tailrace serve`. The exit status is 1 only if it finds what would stop
    that command.
    """
    from tailrace.cli.doctor.command import run

    plan.adopt()
    click.get_current_context().exit(run(values, plan.models, as_json, check_timeout))


@main.command()
@click.argument("shell", type=click.Choice(list(SHELLS)))
def completion(shell: str) -> None:
    """Print a script that completes commands and flags.

    \b
    bash, in ~/.bashrc:  eval "$(tailrace completion bash)"
    zsh, in ~/.zshrc:    eval "$(tailrace completion zsh)"
    fish, in its config: tailrace completion fish | source
    """
    click.echo(SHELLS[shell](main, {}, "tailrace", "_TAILRACE_COMPLETE").source())


# It measures other programs too, so it must not pick up a deployment's key or model.
options.read_variables(bench, prefix="TAILRACE_BENCH_")
for _, each in options.commands(main):
    options.read_variables(each)
