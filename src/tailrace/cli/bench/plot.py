"""Throughput against latency: a line for each server, with a point for each concurrency."""

from __future__ import annotations

from typing import NamedTuple

from tailrace.cli.bench.results import BenchResults
from tailrace.cli.bench.svg import LEGEND_ROW, Drawing, colour, legend_width, ticks
from tailrace.cli.bench.workloads import SWEEP

LEFT, RIGHT, TOP, BOTTOM = 76, 620, 72, 380


class Point(NamedTuple):
    clients: int
    seconds: float
    tokens_per_second: float


def curve(results: BenchResults, server: str) -> list[Point]:
    return sorted(
        Point(
            rounds[0].clients,
            results.median(server, workload, "request_p50_ms") / 1000,
            results.median(server, workload, "tokens_per_second"),
        )
        for workload in results.workloads
        if workload.startswith(SWEEP) and (rounds := results.rounds(server, workload))
    )


def plot(results: BenchResults) -> str | None:
    """None until a point of the sweep has been measured."""
    curves = {server: points for server in results.models if (points := curve(results, server))}
    if not curves:
        return None
    every = [point for points in curves.values() for point in points]
    across = ticks(max(point.seconds for point in every))
    up = ticks(max(point.tokens_per_second for point in every))

    def x(seconds: float) -> float:
        return LEFT + (RIGHT - LEFT) * seconds / across[-1]

    def y(speed: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * speed / up[-1]

    labels = list(curves)
    height = max(BOTTOM + 56, TOP + LEGEND_ROW * len(labels))
    drawing = Drawing(RIGHT + 20 + legend_width(labels), height, "Throughput against latency")
    drawing.text(16, 48, "Up and left is better. Each point shows its number of clients.", "start")
    for tick in across:
        drawing.grid_line(x(tick), TOP, x(tick), BOTTOM)
        drawing.text(x(tick), BOTTOM + 18, f"{tick:,g}")
    for tick in up:
        drawing.grid_line(LEFT, y(tick), RIGHT, y(tick))
        drawing.text(LEFT - 8, y(tick) + 4, f"{tick:,g}", "end")
    drawing.text((LEFT + RIGHT) / 2, BOTTOM + 42, "Seconds for a request (median)")
    drawing.text(-(TOP + BOTTOM) / 2, 22, "Output tokens a second", transform="rotate(-90)")

    for series, points in enumerate(curves.values()):
        places = [(x(point.seconds), y(point.tokens_per_second)) for point in points]
        path = " ".join(f"{left:.1f},{top:.1f}" for left, top in places)
        drawing.add("polyline", points=path, fill="none", stroke=colour(series), stroke_width=2)
        for point, (left, top) in zip(points, places, strict=True):
            drawing.add("circle", cx=left, cy=top, r=4, fill=colour(series))
            drawing.text(left - 5, top - 7, str(point.clients), "end", font_size=11)
    drawing.legend(RIGHT + 20, TOP, labels)
    return drawing.render()
