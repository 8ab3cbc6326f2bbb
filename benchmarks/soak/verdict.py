"""The table by minute, and what the samples amount to."""

from statistics import median

from benchmarks.soak.gauges import GAUGES, Gauge, Sample

WARM_UP = 1 / 4  # Of the run.
WINDOW = 1 / 4  # Of what follows it. Growth is from the first such window's median to the last's.
LEAST_MINUTES = 2  # Of samples after warm-up, for a gauge to be judged.
MOST_KEYS_LEFT, MOST_BYTES_LEFT = 32, 64 * 1024

Finding = tuple[bool | None, str]  # With None, the run was too short to tell.


def limits() -> str:
    allowed = ", ".join(f"{gauge.name} {_limit(gauge)}" for gauge in GAUGES)
    return (
        f"Growth allowed after warm-up: {allowed}\n"
        f"Left in Redis at the end: at most {MOST_KEYS_LEFT} keys and {MOST_BYTES_LEFT} bytes"
    )


def heading() -> str:
    names = ["minute", "requests", *(gauge.name for gauge in GAUGES)]
    return f"| {' | '.join(names)} |\n{'| --- ' * len(names)}|"


def row(samples: list[Sample]) -> str:
    """The medians of one minute."""
    cells = [f"{samples[-1].minute:6.0f}", f"{samples[-1].requests:8}"]
    for index, gauge in enumerate(GAUGES):
        decimals = 1 if gauge.name.endswith("MiB") else 0
        cells.append(f"{_level(samples, index):{len(gauge.name)}.{decimals}f}")
    return f"| {' | '.join(cells)} |"


def judge(samples: list[Sample], left: dict[str, int]) -> list[Finding]:
    size = sum(left.values())
    is_tidy = len(left) <= MOST_KEYS_LEFT and size <= MOST_BYTES_LEFT
    largest = ", ".join(sorted(left, key=left.__getitem__, reverse=True)[:5])
    tidiness = f"left in Redis: {len(left)} keys, {size} bytes; the largest are {largest}"
    return [*(_growth(samples, index) for index in range(len(GAUGES))), (is_tidy, tidiness)]


def _growth(samples: list[Sample], index: int) -> Finding:
    gauge = GAUGES[index]
    filling = [sample.minute for sample in samples if sample.requests < gauge.fills_by]
    start = max(samples[-1].minute * WARM_UP, gauge.fills_for + 1, *filling)
    if samples[-1].minute - start < LEAST_MINUTES:
        return None, f"{gauge.name}: not judged, as it may still be filling at minute {start:g}"
    judged = [sample for sample in samples if sample.minute > start]
    width = round(len(judged) * WINDOW)
    first, last = judged[:width], judged[-width:]
    before, after = _level(first, index), _level(last, index)
    name = gauge.name
    if gauge.by_floor:
        name += f" (median {before:.1f} to {after:.1f}), floor"
        before, after = (min(sample.values[index] for sample in part) for part in (first, last))
    requests = last[width // 2].requests - first[width // 2].requests
    allowed = gauge.limit + gauge.share * before
    return after - before <= allowed, (
        f"{name}: {before:.1f} to {after:.1f} ({after - before:+.1f}, limit {_limit(gauge)}) "
        f"over {requests} requests, after minute {start:g}"
    )


def _level(samples: list[Sample], index: int) -> float:
    return median(sample.values[index] for sample in samples)


def _limit(gauge: Gauge) -> str:
    return f"+{gauge.limit:g}" + (f" and {gauge.share:.0%}" if gauge.share else "")
