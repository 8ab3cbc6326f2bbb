"""`tailrace usage`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

import click
from rich.console import Console

from tailrace.cli.fleet import formatting
from tailrace.cli.fleet.deployment import Deployment
from tailrace.cli.fleet.formatting import ResponsiveTable, titled
from tailrace.protocol.admin.usage import read_usage_report
from tailrace.protocol.metrics.usage import Usage

_FIELDS = {
    "Requests": "requests",
    "Prompt": "prompt_tokens",
    "Cached": "cached_tokens",
    "Output": "completion_tokens",
}


async def show(deployment: Deployment, days: int, as_json: bool) -> None:
    report = await read_usage_report(await deployment.admins(), days)
    period = "today" if days == 1 else f"in the last {days} days"
    if as_json:
        click.echo(formatting.as_json(report, indent=2))
    elif not report.usage:
        click.echo(f"Cell {report.cell} has no usage {period}.")
    else:
        console = Console()
        for model in sorted({row.model for row in report.usage}):
            rows = [row for row in report.usage if row.model == model]
            by_day = _table(rows, {"Day": "word", "Key": "name"})
            console.print(titled(f"{model}, by day in UTC", by_day), "")
        console.print(titled(f"All models, {period}", _table(report.usage, {"Key": "name"})))


def _table(usage: Sequence[Usage], columns: dict[str, str]) -> ResponsiveTable:
    """The sums of the rows that agree in the fields which `columns` name."""

    def group(row: Usage) -> list[str]:
        return [str(getattr(row, column.lower())) for column in columns]

    lines = []
    for names, members in groupby(sorted(usage, key=group), group):
        figures = zip(*map(attrgetter(*_FIELDS.values()), members), strict=True)
        lines.append([*names, *(f"{sum(each):,}" for each in figures)])
    return ResponsiveTable(columns | dict.fromkeys(_FIELDS, "figure"), lines)
