"""The route. Each scrape reads Redis anew, so every gateway reports the same fleet."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from dataclasses import dataclass

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder

from tailrace.gateway.fleet import FLEET
from tailrace.gateway.metrics.counters import counters, histograms
from tailrace.gateway.metrics.gauges import gauges
from tailrace.protocol.errors import RequestError
from tailrace.protocol.totals.reading import Totals


@dataclass(frozen=True, eq=False)
class _Scrape:
    """A collector of what has already been read, since `collect` cannot wait for Redis."""

    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


class MetricsRoute:
    def __init__(self, cell: str) -> None:
        self._cell = cell
        self._answers: collections.Counter[tuple[str, int]] = collections.Counter()
        self._process = ProcessCollector(registry=None)

    def install(self, app: web.Application) -> None:
        app[METRICS] = self
        app.router.add_get("/metrics", self._get)

    def count_request(self, route: str | None, status: int) -> None:
        """`route` is a pattern of ours, and never a client's path."""
        self._answers[route or "unknown", status] += 1

    async def _get(self, request: web.Request) -> web.Response:
        try:
            fleet = await self._fleet(request.app)
        except RequestError:
            fleet = []  # A gap is true, where zeros would look like a reset of every counter.
        registry = CollectorRegistry()
        registry.register(_Scrape([*fleet, *self._own(redis_is_up=bool(fleet))]))
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(registry), headers={"Content-Type": content_type})

    async def _fleet(self, app: web.Application) -> list[Metric]:
        fleet = await app[FLEET].snapshot(owner="")
        totals = {model: Totals(fields) for model, fields in fleet.totals.items()}
        return [*counters(self._cell, totals), *histograms(self._cell, totals), *gauges(fleet)]

    def _own(self, *, redis_is_up: bool) -> Iterator[Metric]:
        up = GaugeMetricFamily(
            "tailrace_gateway_redis_up", "Whether this gateway could read Redis.", labels=["cell"]
        )
        up.add_metric([self._cell], redis_is_up)
        yield up
        answers = CounterMetricFamily(
            "tailrace_gateway_http_requests",
            "HTTP requests that this gateway has answered.",
            labels=["cell", "route", "status"],
        )
        for (route, status), count in self._answers.items():
            answers.add_metric([self._cell, route, str(status)], count)
        yield answers
        yield from self._process.collect()


METRICS = web.AppKey("metrics", MetricsRoute)
