"""Figures, names and tables for a terminal."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence

import click
import msgspec
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, JustifyMethod, RenderableType, RenderResult
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from tailrace.cli.common.terminal import escape_controls

NOTHING = "-"
SHORT_ID = 8  # Enough to name a worker to `drain`.
_MIN_NAME_WIDTH = 12  # A name that is folded into fewer columns cannot be read.
_GAP = 2


def one_line(text: str) -> str:
    """Untrusted text, escaped and kept to one line."""
    return escape_controls(text).replace("\n", r"\n").replace("\t", r"\t")


def say(message: str) -> None:
    click.echo(one_line(message))


def as_json(value: object, indent: int | None = None) -> str:
    """In ASCII, since JSON itself lets some of a terminal's control characters through."""
    return json.dumps(msgspec.to_builtins(value), indent=indent)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return NOTHING
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= 2 * length:
            return f"{int(seconds // length)} {unit}"
    return f"{1000 * max(0, seconds):.0f} ms"


def size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def share(part: int, whole: int) -> str:
    """Rounded down, so that 100% means all."""
    return f"{100 * part // whole}%" if whole else NOTHING


def titled(title: str, *body: RenderableType) -> Group:
    return Group(Text(one_line(title), style="bold"), *body)


class ResponsiveTable:
    """A table, or a block for each row where the terminal is too narrow for one.

    Each column's kind is `name`, which folds if it must, `word` or `figure`.
    """

    def __init__(self, columns: Mapping[str, str], rows: Iterable[Sequence[str]]) -> None:
        self._columns = columns
        self._rows = [[one_line(cell) for cell in row] for row in rows]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if self._min_width() <= options.max_width:
            yield self._table()
            return
        for row in self._rows:
            first, *rest = (Text(f"{x}: {y}") for x, y in zip(self._columns, row, strict=True))
            yield first
            yield Padding.indent(Group(*rest), _GAP)

    def _min_width(self) -> int:
        widths = (max(map(cell_len, x)) for x in zip(self._columns, *self._rows, strict=True))
        least = [
            min(width, _MIN_NAME_WIDTH) if kind == "name" else width
            for width, kind in zip(widths, self._columns.values(), strict=True)
        ]
        return sum(least) + _GAP * (len(least) - 1)

    def _table(self) -> Table:
        table = Table(box=None, pad_edge=False, header_style="dim")
        for heading, kind in self._columns.items():
            justify: JustifyMethod = "right" if kind == "figure" else "left"
            table.add_column(heading, justify=justify, no_wrap=kind != "name", overflow="fold")
        for row in self._rows:
            table.add_row(*map(Text, row))
        return table
