"""The benchmarks use internals and run only by hand, so these tests notice what breaks them."""

import importlib
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tailrace.cli.bench.results import BenchResults, BenchRun

ROOT = Path(__file__).parents[2]
PROGRAMS = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted(ROOT.glob("benchmarks/**/*.py"))
    if "__main__" in path.read_text()
]


@pytest.fixture
def run(monkeypatch):
    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module, *map(str, arguments)])
        importlib.import_module(module).main()

    return run


@pytest.mark.parametrize("module", PROGRAMS)
def test_benchmark_shows_its_help(run, capsys, module):
    with pytest.raises(SystemExit, match="0"):
        run(module, "--help")
    assert capsys.readouterr().out.startswith("usage:")


def test_chart_gives_each_speed_relative_to_the_faster_peer(run, tmp_path):
    speeds = {("a", "single"): 30, ("b", "single"): 20, ("c", "single"): 10, ("b", "batch"): 5}
    results = BenchResults(models=dict.fromkeys("abc", "m"))
    for (server, workload), speed in speeds.items():
        figures = dict.fromkeys(BenchRun.__struct_fields__, speed)
        results.runs.append(BenchRun(**figures | {"server": server, "workload": workload}))
    (saved := tmp_path / "runs.json").write_text(results.as_json())
    run("benchmarks.chart", saved, tmp_path / "out.svg", "--ours", "a=Ours", "--peers", "b", "c")
    texts = [text.text for text in ElementTree.parse(tmp_path / "out.svg").findall(".//{*}text")]
    assert texts[-3:] == ["Ours", "b", "c"]
    assert [x for x in texts if len(x) == 4 and x[1] == "." and x[3].isdigit()] == [
        "1.50",
        "1.00",
        "1.00",
        "0.50",
    ]
