"""What was measured, its file, and the comparisons drawn from it."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec

TIMED_BY_FIRST_TOKEN = "prefill"


class BenchRun(msgspec.Struct, frozen=True, kw_only=True):
    server: str
    workload: str
    seed: int
    clients: int
    requests: int
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    chunks: int
    tokens_per_second: float
    first_token_p50_ms: float
    first_token_p99_ms: float
    inter_token_mean_ms: float
    inter_token_p50_ms: float
    inter_token_p99_ms: float
    request_p50_ms: float


class BenchFailure(msgspec.Struct, frozen=True, kw_only=True):
    server: str
    workload: str
    seed: int
    message: str


class BenchResults(msgspec.Struct, kw_only=True):
    version: Literal[1] = 1
    models: dict[str, str] = {}  # By the server's label.
    temperature: float = 0.0
    top_p: float = 1.0
    runs: list[BenchRun] = []
    failures: list[BenchFailure] = []

    @classmethod
    def load(cls, path: Path) -> BenchResults:
        return msgspec.json.decode(path.read_bytes(), type=cls)

    def as_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self)).decode() + "\n"

    @property
    def workloads(self) -> list[str]:
        return list(dict.fromkeys(run.workload for run in self.runs))

    def servers(self, workload: str) -> list[str]:
        """Those that have finished this workload at least once."""
        return [server for server in self.models if self.rounds(server, workload)]

    def rounds(self, server: str, workload: str) -> list[BenchRun]:
        return [run for run in self.runs if (run.server, run.workload) == (server, workload)]

    def median(self, server: str, workload: str, field: str) -> float:
        figures: list[float] = [getattr(run, field) for run in self.rounds(server, workload)]
        return statistics.median(figures)

    def ratio(self, server: str, workload: str, rivals: Iterable[str]) -> float | None:
        """How many times as fast it is as the fastest of `rivals`, if any of them has a figure."""
        speeds = [self._speed(rival, workload) for rival in rivals if self.rounds(rival, workload)]
        return self._speed(server, workload) / max(speeds) if speeds else None

    def _speed(self, server: str, workload: str) -> float:
        if workload == TIMED_BY_FIRST_TOKEN:
            return 1 / self.median(server, workload, "first_token_p50_ms")
        return self.median(server, workload, "tokens_per_second")
