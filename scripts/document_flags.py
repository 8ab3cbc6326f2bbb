"""Rewrite the tables of flags at the end of a Markdown page, from the commands themselves."""

import sys
from pathlib import Path

import click

from tailrace.cli.common.flags import FLAGS, Flag
from tailrace.cli.common.options import FlagOption, commands, long_name
from tailrace.cli.main import main

MARK = "<!-- `make docs` writes all that follows. -->\n"
COMMANDS = dict(commands(main))


def table(head: list[str], rows: list[list[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "".join("| " + " | ".join(x.replace("|", r"\|") for x in row) + " |\n" for row in lines)


def shared_row(flag: Flag) -> list[str]:
    """A flag of the settings, which several commands may take."""
    options = {
        name: option
        for name, command in COMMANDS.items()
        for option in command.params
        if isinstance(option, FlagOption) and option.flag is flag
    }
    takers = {}
    for name, option in options.items():
        takers.setdefault(shared_default(option), []).append(name)
    if len(takers) > 1:
        shown = "; ".join(f"{', '.join(names)}: {text}" for text, names in takers.items() if text)
    else:
        (shown,) = takers
    usage = f"`--{flag.name} {flag.kind.metavar}`"
    return [usage, f"`{flag.variable}`", ", ".join(options), shown, option.description]


def shared_default(option: FlagOption) -> str:
    if option.required:
        return "required"
    return f"`{option.default_text}`" if option.default_text else ""


def own_row(option: click.Option, context: click.Context) -> list[str]:
    usage = long_name(option) + ("" if option.is_flag else f" {option.make_metavar(context)}")
    default = f"`{option.default}`" if isinstance(option.default, str | int | float) else ""
    shown = "required" if option.required else "" if option.is_flag else default
    variable = f"`{option.envvar}`" if option.envvar else ""
    return [f"`{usage}`", variable, shown, option.help or ""]


def own_section(name: str, command: click.Command) -> str:
    rows = [
        own_row(option, click.Context(command))
        for option in command.params
        if isinstance(option, click.Option) and not isinstance(option, FlagOption)
    ]
    head = ["Flag", "Variable", "Default", "Meaning"]
    return f"\n### Only for `{name}`\n\n{table(head, rows)}" if rows else ""


page = Path(sys.argv[1])
introduction = page.read_text().partition(MARK)[0]
shared = table(["Flag", "Variable", "Commands", "Default", "Meaning"], [*map(shared_row, FLAGS)])
own = "".join(own_section(name, COMMANDS[name]) for name in sorted(COMMANDS))
page.write_text(f"{introduction}{MARK}\n{shared}{own}")
