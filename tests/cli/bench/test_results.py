import msgspec
import pytest

from tailrace.cli.bench.measure import percentile_ms
from tailrace.cli.bench.results import BenchResults, BenchRun, table
from tests.cli.bench.support import rows


def run(server, workload, **figures):
    ones = dict.fromkeys(BenchRun.__struct_fields__, 1)
    return BenchRun(**ones | {"server": server, "workload": workload} | figures)


def test_the_ratio_is_of_medians_against_the_fastest_other_server():
    figures = {"a": [100, 300, 9000], "b": [150, 140, 160], "c": [50, 60, 70]}
    results = BenchResults(models=dict.fromkeys(figures, "m"))
    for server, rounds in figures.items():
        results.runs += [run(server, "batch", tokens_per_second=figure) for figure in rounds]
        results.runs += [run(server, "prefill", first_token_p50_ms=figure) for figure in rounds]
    shown = rows(table(results))
    assert shown["batch", "a"]["Tokens/s"] == "300.0"
    assert [shown["batch", server]["Ratio"] for server in figures] == ["2.00", "0.50", "0.20"]
    assert [shown["prefill", server]["Ratio"] for server in figures] == ["0.20", "0.40", "2.50"]


def test_percentiles_are_by_nearest_rank():
    seconds = [float(n) for n in range(200, 0, -1)]
    assert [percentile_ms(seconds, percent) for percent in (50, 99)] == [100_000, 198_000]
    assert [percentile_ms([4, 1, 3, 2], percent) for percent in (50, 99)] == [2000, 4000]


def test_a_file_of_a_later_version_is_not_misread(tmp_path):
    file = tmp_path / "runs.json"
    file.write_text('{"version": 2}')
    with pytest.raises(msgspec.ValidationError, match="version"):
        BenchResults.load(file)
