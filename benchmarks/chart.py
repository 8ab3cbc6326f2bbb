"""Bars for each workload, relative to the faster peer, from the JSON of `tailrace bench`.

    python -m benchmarks.chart RESULTS OUT.svg --ours LABEL... --peers LABEL... [--title TEXT]

Servers are drawn in the order given. Write LABEL=NAME to show one under another name.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from tailrace.cli.bench.results import BenchResults
from tailrace.cli.bench.svg import Drawing, colour, legend_width, ticks
from tailrace.cli.bench.workloads import WORKLOADS

LEFT, TOP, BOTTOM = 52, 76, 290
BAR, GAP = 32, 28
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
    up = ticks(max(ratios.values()))
    group = max(BAR * len(names), 96) + GAP
    right = LEFT + group * len(workloads)

    def y(ratio: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * ratio / up[-1]

    labels = list(names.values())
    drawing = Drawing(max(640, right + 16 + legend_width(labels)), BOTTOM + 52, title)
    drawing.text(16, 48, "Speed relative to the faster peer. Higher is better.", "start")
    for tick in up:
        drawing.grid_line(LEFT, y(tick), right, y(tick))
        drawing.text(LEFT - 8, y(tick) + 4, f"{tick:g}×", "end")
    for place, workload in enumerate(workloads):
        middle = LEFT + group * (place + 0.5)
        drawing.text(middle, BOTTOM + 20, workload, font_weight="bold")
        drawing.text(middle, BOTTOM + 37, MEANINGS[workload], font_size=11)
        for series, server in enumerate(names):
            if ratio := ratios.get((workload, server)):
                x, top = middle + BAR * (series - len(names) / 2), y(ratio)
                size = {"width": BAR - 4, "height": BOTTOM - top}
                drawing.add("rect", x=x + 2, y=top, fill=colour(series), **size)
                drawing.text(x + BAR / 2, top - 5, f"{ratio:.2f}", font_size=11)
    drawing.legend(right + 16, TOP, labels)
    return drawing.render()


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
