"""What was measured: as a JSON file, and as a table for a terminal or for Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec

_FIGURES = {
    "Tokens/s": "tokens_per_second",
    "First p50": "first_token_p50_ms",
    "First p99": "first_token_p99_ms",
    "Inter mean": "inter_token_mean_ms",
    "Inter p50": "inter_token_p50_ms",
    "Inter p99": "inter_token_p99_ms",
}
_HEAD = ["Workload", "Server", "Rounds", *_FIGURES, "Cached", "Ratio"]
_NAME_COLUMNS = 2
_LEGEND = """
Medians of the rounds. First and Inter are milliseconds to the first token and between tokens.
Ratio is the speed against the fastest other server: by First p50 for prefill, else by Tokens/s."""
_BUNDLED = 1.1  # Tokens a chunk. A few are always held back, as parts of a character.


class BenchRun(msgspec.Struct, frozen=True, kw_only=True):
    """The figures of one workload on one server, in one round."""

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


class BenchFailure(msgspec.Struct, frozen=True):
    """Why a server could not run a workload."""

    server: str
    workload: str
    seed: int
    message: str


class BenchResults(msgspec.Struct, kw_only=True):
    """Every run and failure so far, as `--json` saves them."""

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
        if workload == "prefill":
            return 1 / self.median(server, workload, "first_token_p50_ms")
        return self.median(server, workload, "tokens_per_second")


def table(results: BenchResults) -> str:
    rows = [
        _row(results, server, workload)
        for workload in results.workloads
        for server in results.servers(workload)
    ]
    widths = [max(map(len, column)) for column in zip(_HEAD, *rows, strict=True)]
    rule = ["-" * width for width in widths]
    lines = [_line(cells, widths) for cells in (_HEAD, rule, *rows)]
    return "\n".join([*lines, _LEGEND, *_bundling_notes(results)])


def _row(results: BenchResults, server: str, workload: str) -> list[str]:
    rounds = results.rounds(server, workload)
    figures = (results.median(server, workload, field) for field in _FIGURES.values())
    cached = sum(run.cached_tokens for run in rounds)
    prompts = sum(run.prompt_tokens for run in rounds)
    ratio = results.ratio(server, workload, set(results.models) - {server})
    return [
        workload,
        server.replace("|", r"\|"),
        str(len(rounds)),
        *(f"{figure:,.1f}" if figure else "-" for figure in figures),
        f"{cached / prompts:.0%}" if prompts else "-",
        f"{ratio:.2f}" if ratio else "-",
    ]


def _line(cells: list[str], widths: list[int]) -> str:
    padded = (
        cell.ljust(width) if column < _NAME_COLUMNS else cell.rjust(width)
        for column, (cell, width) in enumerate(zip(cells, widths, strict=True))
    )
    return f"| {' | '.join(padded)} |"


def _bundling_notes(results: BenchResults) -> list[str]:
    notes = []
    for server in results.models:
        runs = [run for run in results.runs if run.server == server]
        tokens, chunks = sum(run.output_tokens for run in runs), sum(run.chunks for run in runs)
        if tokens > _BUNDLED * chunks:
            notes.append(f"{server} sent {tokens / chunks:.1f} tokens a chunk; Inter is per token.")
    return notes
