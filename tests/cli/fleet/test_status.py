import json

import msgspec
import pytest
import redis
from click.testing import CliRunner
from msgspec.structs import replace
from rich.console import Console

from tailrace.cli.fleet import status
from tailrace.cli.fleet.status import render
from tailrace.cli.main import main
from tailrace.protocol.admin.snapshot import Batch, Snapshot
from tailrace.protocol.reports import ModelCard, TierReport
from tests.protocol.admin.support import beat, leave
from tests.protocol.support import job
from tests.support.processes import free_port

ODD = "[red]x\x1b[2J\x9b\n:smile:"
SPELLED = r"[red]x\x1b[2J\x9b\n:smile:"


def snapshot(operate):
    return msgspec.json.decode(operate("status", "--json").stdout, type=Snapshot)


def drawn(*snapshots, width=80):
    console = Console(width=width, color_system=None)
    with console.capture() as page:
        console.print(render(*snapshots))
    return page.get()


def test_queue_with_no_worker_is_named_and_names_stay_text(operate, redis_server, cell):
    leave(redis_server.url, cell, job(), ModelCard(ODD, ODD, 0))
    text, document = operate("status").stdout, operate("status", "--json").stdout
    assert f"! No worker serves {SPELLED}, which has 1 request waiting" in text
    assert not set("\x1b\x9b") & set(text + document)
    assert (json.loads(document)["format"], json.loads(document)["queues"][0]["model"]) == (1, ODD)


def test_long_names_fold_and_cost_no_figure_at_80_columns(operate, hands):
    model, host = "org/" + "long-model-" * 9, "tailrace-worker-large-6d5f7c9b8d-x2x7q"
    device = {"device": "cuda:0", "kernels": "flashinfer", "ranks": 2, "version": "0.1.0"}
    worker = beat(hands(names=[model]), model=model, host=host, jobs=123, uptime=7200, **device)
    batch = {"source": "inbox", "status": "in_progress", "model": None, "failed": None}
    batches = [Batch(id=ODD * 9, total=1000, done=999, created=0, **batch)] * 12
    page = drawn(replace(snapshot(operate), batches=tuple(batches)))
    assert max(map(len, page.splitlines())) <= 80
    assert "…" not in page
    (row,) = (line for line in page.splitlines() if line.startswith(worker.id[:8]))
    assert row.split()[-6:] == ["busy", "123", "25%", "2", "h", "0.1.0"]
    assert "99%  1,000" in page
    assert "At least 2 more are unfinished" in page


def test_tiers_are_shown_once_a_worker_has_any(operate, hands):
    beat(hands())
    assert "tiers" not in operate("status").stdout
    disk = TierReport(size=2**35, used=2**30, restores=True, folder="a")
    for _ in range(2):
        worker = beat(hands(), tiers={"disk": disk})
        worker.count({"tier_hit_tokens:disk": 3000, "tier_evictions:disk": 2})
    (row,) = (line for line in drawn(snapshot(operate)).splitlines() if line.startswith("disk"))
    assert row.split() == ["disk", "2", "1.0", "GiB", "32.0", "GiB", "6,000", "4", "0"]


@pytest.mark.parametrize("width", [30, 45])
def test_narrow_terminal_gets_a_block_for_each_row(operate, hands, width):
    model = "org/a-long-model-name"
    beat(hands(names=[model]), model=model, host="gpu-node-7", jobs=123, device="cuda:0")
    lines = [line.rstrip() for line in drawn(snapshot(operate), width=width).splitlines()]
    assert max(map(len, lines)) <= width
    assert {f"Model: {model}", "  Batch: 0", "  Device: cuda:0 native", "  Jobs: 123"} <= set(lines)


def test_model_with_no_worker_and_no_work_is_neither_a_problem_nor_well(operate, hands):
    beat(hands())
    assert "All is well" in drawn(replace(snapshot(operate), problems=()))
    hands(names=["asleep"]).announce()
    fleet = snapshot(operate)
    assert [each.code for each in fleet.problems] == ["no_gateway"]
    page = drawn(replace(fleet, problems=()))
    assert "All is well" not in page
    assert "A model has no worker, but no request waits" in " ".join(page.split())


def test_two_snapshots_give_rates(operate):
    empty = snapshot(operate)
    before = replace(empty, time=0, totals={"m": {"generated_tokens": 100, "prompt_tokens": 900}})
    after = {"generated_tokens": 600, "prompt_tokens": 1000, "cached_tokens": 40}
    page = drawn(replace(empty, time=10, totals={"m": after}), before)
    assert page.splitlines()[-1].split() == ["m", "0", "50", "-", "40%"]
    assert "check --cell" in " ".join(page.split())


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_watch_outlasts_an_outage(operate, monkeypatch, flags):
    read, turns = status.read_snapshot, [None, redis.ConnectionError(), None, KeyboardInterrupt()]

    async def unreliable(link):
        if failure := turns.pop(0):
            raise failure
        return await read(link)

    monkeypatch.setattr(status, "_INTERVAL", 0)
    monkeypatch.setattr(status, "read_snapshot", unreliable)
    result = operate("status", "--watch", *flags)
    assert result.exit_code == 130
    assert "Cannot reach Redis" in result.output
    assert result.stdout.count('"format": 1' if flags else "Cell ") == 2


def test_deployment_that_is_not_there_is_explained(tmp_path):
    def error(*flags, **variables):
        result = CliRunner().invoke(main, ["status", *flags], env=variables)
        assert result.exit_code
        return result.stderr

    url = f"redis://:sesame@127.0.0.1:{free_port()}"
    assert "Cannot reach Redis" in error("--redis-url", url)
    assert "sesame" not in error("--redis-url", url)
    assert "check what follows the `?`" in error("--redis-url", f"{url}?ssl=true")
    assert "No `tailrace serve`" in error("--data-dir", str(tmp_path), TAILRACE_REDIS_URL=url)
    assert "give only one" in error("--data-dir", str(tmp_path), "--redis-url", url)
