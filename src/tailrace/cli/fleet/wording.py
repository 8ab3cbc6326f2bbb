"""Figures, names and tables for a terminal."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence

import msgspec
from rich.console import JustifyMethod
from rich.table import Table
from rich.text import Text

from tailrace.cli.terminal import harmless

NOTHING = "-"
SHORT_ID = 8  # Enough to name a worker to `drain`.


def name(text: str) -> str:
    """Anybody's text, kept to one line."""
    return harmless(text).replace("\n", r"\n").replace("\t", r"\t")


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


def table(columns: Mapping[str, str], rows: Iterable[Sequence[str]]) -> Table:
    """Each column's kind is `name`, which folds if it must, `word` or `figure`."""
    result = Table(box=None, pad_edge=False, header_style="dim")
    for heading, kind in columns.items():
        justify: JustifyMethod = "right" if kind == "figure" else "left"
        result.add_column(heading, justify=justify, no_wrap=kind != "name", overflow="fold")
    for row in rows:
        result.add_row(*(Text(name(cell)) for cell in row))
    return result
