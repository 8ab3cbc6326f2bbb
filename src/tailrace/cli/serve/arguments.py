"""The arguments of `serve`, which `doctor` takes too: models, flags, and a file of flags."""

from __future__ import annotations

import dataclasses
import os
from collections import Counter
from dataclasses import dataclass
from typing import Any

import click

from tailrace.cli.common.flags import FILE, NO_DISK_CACHE
from tailrace.cli.common.options import FlagOption, GroupedCommand, Values, build_settings, given
from tailrace.cli.common.terminal import escape_controls
from tailrace.cli.serve.spellings import (
    OURS,
    Argument,
    ArgumentReport,
    CommandLine,
    ConfigFile,
    overlay,
    split,
    translate,
)
from tailrace.cli.serve.vllm_flags import Fate
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.errors import SetupError
from tailrace.worker.settings import WorkerSettings

_WORKERS = {field.name for field in dataclasses.fields(WorkerSettings)}
_FOR_ANY_MODEL = {name for name, flag in OURS.items() if flag.field in _WORKERS}
_FOR_ANY_MODEL -= {"model", "redis-url", "cell"}
_FOR_ONE_MODEL = (
    "served-name",
    "revision",
    "chat-template",
    "dialect",
    "draft-model",
    "lora",
    "lora-dir",
    "health-file",
)


@dataclass(frozen=True)
class ServePlan:
    """What the arguments ask for, beyond the values that all processes share."""

    models: list[Values]  # All the values of each worker.
    variables: dict[str, str]
    notes: list[tuple[str, Fate, str]]

    def adopt(self) -> None:
        """Sets the variables, and logs what became of vLLM's flags."""
        import structlog

        os.environ.update(self.variables)
        log = structlog.get_logger()
        for flag, fate, advice in dict.fromkeys(self.notes):
            (log.warning if fate is Fate.DIFFERS else log.info)(f"{flag}: {advice}")


class Refusals(click.BadParameter):
    """All that is wrong with the arguments."""

    def format_message(self) -> str:
        return self.message


class ServeCommand(GroupedCommand):
    """A command that takes models, `--config` and vLLM's flags, and is given a `plan`.

    A model's own flags outrank the command line, which outranks the file, and that the variables.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._config = click.Option(
            ["--config"],
            type=click.Path(),
            metavar=FILE.metavar,
            expose_value=False,
            help="A YAML file of flags, as vLLM's. A model's own go under `models`.",
        )
        self.params.append(self._config)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[MODEL]...", *super().collect_usage_pieces(ctx)]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # A shell is completing a word.
            return super().parse_args(ctx, args)
        report = ArgumentReport()
        line = split(args, self._own_options(ctx))
        own, _, _ = self.make_parser(ctx).parse_args([*line.others])
        path, _ = self._config.consume_value(ctx, own)
        file = ConfigFile.read(path, report) if isinstance(path, str) else ConfigFile([], {})

        named = {argument.name for argument in line.arguments}
        typed = translate(line.arguments, report)
        shared = overlay(translate((x for x in file.shared if x.name not in named), report), typed)
        sections = {name: translate(x, report) for name, x in file.models.items()}
        in_file = [*filter(None, [shared.get("model")]), *sections]
        if models := _models(line, typed.get("model"), in_file, report):
            shared["model"] = models[0]

        super().parse_args(ctx, [*line.others, *_words(shared)])
        ctx.params.update({OURS[name].field: None for name, x in shared.items() if x is None})
        values = given({x.field: ctx.params[x.field] for x in OURS.values()})
        if keys := _vllm_keys(values, report):
            ctx.params["api_keys"] = keys
            values = {**values, "api_keys": keys}
        workers = _workers(values, models or [values.get("model")], sections, report)
        if report.problems:
            problems = "".join(f"\n  {x}" for x in [*report.problems, *_open_address(values)])
            raise Refusals(escape_controls(f"Change these arguments:{problems}"), ctx)

        variables = {name: text for name, text in shared.items() if name not in OURS}
        ctx.params["plan"] = ServePlan(workers, variables, report.notes)
        return []

    def _own_options(self, ctx: click.Context) -> dict[str, bool]:
        """Those that fill no setting, and whether each takes a value."""
        return {
            name: not option.is_flag
            for option in self.get_params(ctx)
            if isinstance(option, click.Option) and not isinstance(option, FlagOption)
            for name in option.opts
        }


def _models(
    line: CommandLine, typed: str | None, in_file: list[str], report: ArgumentReport
) -> list[str]:
    """`typed` is the value of `--model`."""
    if line.models and typed not in (None, *line.models):
        report.problems.append("--model: Name the models either with it or without it")
    if line.models or not (typed or in_file):
        # Or a model's name could become a key that anyone might guess.
        report.problems += [
            f"--{name}: It takes all the words up to the next flag, so name the models before it, "
            "or repeat the flag for each value"
            for name in line.early_lists
        ]
    return line.models or ([typed] if typed else [*dict.fromkeys(in_file)])


def _vllm_keys(values: Values, report: ArgumentReport) -> tuple[str, ...]:
    """A server that vLLM's variable guarded stays guarded, unless our own settings decide."""
    gateway = build_settings(GatewaySettings, values)
    if not (key := os.environ.get("VLLM_API_KEY")) or gateway.has_keys or gateway.no_auth:
        return ()
    report.notes.append(("VLLM_API_KEY", Fate.KEPT, "It is `--api-key`"))
    return tuple(
        translate([Argument("api-key", [key], "VLLM_API_KEY, as ")], report).get("api-key", ())
    )


def _words(own: dict[str, Any]) -> list[str]:
    return [
        f"--{name}={OURS[name].type.show(item)}"
        for name, value in own.items()
        if name in OURS and value is not None
        for item in (value if OURS[name].repeatable else [value])
    ]


def _workers(
    values: Values, models: list[Any], sections: dict[str, dict[str, Any]], report: ArgumentReport
) -> list[Values]:
    """A model is None if none was named."""
    shared = dict(values)
    if len(models) > 1:
        shared.pop("device_memory", None)  # It is for all of them together.
        report.problems += [
            f"--{name}: With several models, put it under one's name in `models:` of --config"
            for name in _FOR_ONE_MODEL
            if OURS[name].field in values
        ]
    # A file may describe more models than are served, but not while one of those has no entry.
    if (unused := sections.keys() - set(models)) and set(models) - sections.keys():
        report.problems.append(
            f"--config: It has flags for {', '.join(sorted(unused))}, which is not served; write "
            "each model's name there as on the command line"
        )
    for model, section in sections.items():
        report.problems += [
            f"--config: {name} is not for one model; move it from {model} to the top of the file"
            for name in section
            if name not in _FOR_ANY_MODEL
        ]
    workers = []
    for model in models:
        own = {OURS[x].field: y for x, y in sections.get(model, {}).items() if x in _FOR_ANY_MODEL}
        workers.append(given(overlay(shared, own) | {"model": model}))
    if any("disk_cache" in each for each in workers):
        workers = [
            x if "disk_cache" in x else given({**x, "disk_cache_size": None}) for x in workers
        ]
    elif any("disk_cache_size" in each for each in workers):
        report.problems.append(NO_DISK_CACHE)
    if len(workers) > 1 and not values.keys() & {"served_names", "loras"}:
        names = Counter(name for each in workers for name in _names(each))
        report.problems += [
            f"Several models are served as {name}; name each once, or give it a `served-name`"
            for name, count in names.items()
            if count > 1
        ]
    return workers


def _names(worker: Values) -> set[str]:
    """Those of its model and of its adapters."""
    adapters = (option.partition("=")[0] for option in worker.get("loras", ()))
    return {*worker.get("served_names", [worker["model"]]), *adapters}


def _open_address(values: Values) -> list[str]:
    """The gateway would refuse it next, and one run should show all there is to change."""
    from tailrace.gateway.http.access import check_exposure

    try:
        check_exposure(build_settings(GatewaySettings, values))
    except SetupError as error:
        return [str(error)]
    return []
