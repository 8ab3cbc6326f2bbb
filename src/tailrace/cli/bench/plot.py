"""The sweep as an SVG chart. This needs matplotlib, from the `plot` extra."""

from __future__ import annotations

import io
import warnings

import matplotlib
from matplotlib.figure import Figure

from tailrace.cli.bench.results import BenchResults
from tailrace.cli.bench.workloads import SWEEP

# Labels stay text, whatever they hold, and the reader's fonts draw them.
matplotlib.rcParams.update({"svg.fonttype": "none", "text.parse_math": False, "text.usetex": False})
warnings.filterwarnings("ignore", "Glyph .* missing from")

_DARK = "@media (prefers-color-scheme: dark) { svg { filter: invert(93%) hue-rotate(180deg) } }"


def plot_sweep(results: BenchResults) -> str | None:
    """A line for each server and a point for each concurrency, or None before the first point."""
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes, servers = figure.subplots(), []
    for server in results.models:
        if sweep := [x for x in results.workloads if SWEEP in x and results.rounds(server, x)]:
            seconds = [results.median(server, each, "request_p50_ms") / 1000 for each in sweep]
            speeds = [results.median(server, each, "tokens_per_second") for each in sweep]
            axes.plot(seconds, speeds, marker="o")
            servers.append(server)
            for workload, point in zip(sweep, zip(seconds, speeds, strict=True), strict=True):
                clients = results.rounds(server, workload)[0].clients
                axes.annotate(str(clients), point, (-12, 5), textcoords="offset points")
    if not servers:
        return None
    figure.suptitle("Throughput against latency", weight="bold")
    figure.legend(axes.lines, servers, loc="outside right center")
    axes.set_title("Up and left is better. Each point shows its number of clients.", size="medium")
    axes.set(xlabel="Seconds for a request (median)", ylabel="Output tokens a second")
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.grid(alpha=0.3)
    return as_svg(figure)


def as_svg(figure: Figure) -> str:
    """An image that follows its reader's light or dark theme."""
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue().replace("</style>", f"{_DARK}</style>", 1)
