"""Bars for each workload, relative to the faster peer, from the JSON of `tailrace bench`.

    python -m benchmarks.chart RESULTS OUT.svg --ours LABEL... --peers LABEL... [--title TEXT]

Servers are drawn in the order given. Write LABEL=NAME to show one under another name.
It needs the `plot` extra.
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path

from matplotlib.figure import Figure

from tailrace.cli.bench.plot import as_svg
from tailrace.cli.bench.results import BenchResults
from tailrace.cli.bench.workloads import WORKLOADS

MEANINGS = {
    "single": "1 client",
    "batch": "16 clients",
    "prefill": "2,048 tokens in",
    "agent": "4 conversations",
}


def chart(results: BenchResults, names: dict[str, str], peers: list[str], title: str) -> str:
    ratios = {
        (workload, server): ratio
        for workload in WORKLOADS
        for server in results.servers(workload)
        if server in names and (ratio := results.ratio(server, workload, peers))
    }
    if not ratios:
        raise SystemExit("No peer has finished a workload")
    workloads = list(dict.fromkeys(workload for workload, _ in ratios))
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(names)
    for series, server in enumerate(names):
        offset = width * (series - (len(names) - 1) / 2)
        places = [place + offset for place in range(len(workloads))]
        heights = [ratios.get((workload, server), math.nan) for workload in workloads]
        axes.bar_label(axes.bar(places, heights, 0.9 * width), fmt="{:.2f}", size="small")
    figure.suptitle(title, weight="bold")
    figure.legend(axes.containers, names.values(), loc="outside right center")
    axes.set_title("Speed relative to the faster peer. Higher is better.", size="medium")
    axes.set_xticks(range(len(workloads)), [f"{each}\n{MEANINGS[each]}" for each in workloads])
    axes.yaxis.set_major_formatter("{x:g}×")
    axes.margins(y=0.1)
    axes.set_axisbelow(True)
    axes.grid(axis="y", alpha=0.3)
    return as_svg(figure)


def named(arguments: list[str]) -> dict[str, str]:
    return {label: name or label for label, _, name in (text.partition("=") for text in arguments)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--ours", nargs="+", required=True)
    parser.add_argument("--peers", nargs="+", required=True)
    parser.add_argument("--title", default="Tailrace and its peers")
    options = parser.parse_args()
    results, peers = BenchResults.load(options.results), named(options.peers)
    names = named(options.ours) | peers
    if unknown := names.keys() - results.models.keys():
        parser.error(f"the results have {', '.join(results.models)}, and no {', '.join(unknown)}")
    options.out.write_text(chart(results, names, list(peers), options.title), encoding="utf-8")


if __name__ == "__main__":
    main()
