"""Today's processes take over from release 63162d4, which record.py killed in mid-work."""

import contextlib
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tailrace import BatchClient
from tests.release import support
from tests.release.checkpoint import write_checkpoint
from tests.release.dump import moved_to_now, restore
from tests.release.support import API_KEY, CELL, frames, read, send
from tests.support.deployment import Deployment
from tests.support.processes import TAILRACE, RedisServer, clean_env, wait_until

RECORDED = Path(__file__).with_name("stored.json").read_text()
MANUAL = Path(__file__).parents[2] / "docs/deployment.md"
INTERFACE = json.loads(Path(__file__).with_name("interface.json").read_text())


@pytest.fixture(scope="module")
def stored():
    return json.loads(moved_to_now(RECORDED, json.loads(RECORDED)["recorded_at"]))


def move(server, cluster):
    """Follows the manual."""
    (line,) = re.findall(r"^ *redis-cli (--cluster import .*)", MANUAL.read_text(), re.M)
    places = {"NODE": cluster.nodes[0].endpoint, "OLD": f"127.0.0.1:{server.port}"}
    words = [places.get(word, word) for word in line.split()]
    subprocess.run([shutil.which("redis-cli") or "valkey-cli", *words], check=True, timeout=60)
    server.kill()
    return cluster.url


@pytest.fixture(scope="module", params=["one Redis", "moved to a cluster"])
def today(request, tmp_path_factory, stored):
    folder = tmp_path_factory.mktemp("release")
    with RedisServer(folder, "--maxmemory", "1gb") as server, contextlib.ExitStack() as stack:
        restore(server.client, stored["redis"])
        url = server.url
        if request.param == "moved to a cluster":
            cluster = request.getfixturevalue("redis_cluster")
            for node in cluster.nodes:
                node.client.config_set("maxmemory", "1gb")
                stack.callback(node.client.config_set, "maxmemory", 0)
            url = move(server, cluster)
        today = stack.enter_context(Deployment(folder, url, CELL))
        today.url = url
        today.port = today.gateway("--api-key", API_KEY).wait_ready().port
        today.first_totals = support.counters(today.port)
        today.worker(write_checkpoint(folder / "model"), "--dtype", "float32").wait_ready()
        yield today


def get(today, path, body=None):
    return json.loads(read(today.port, path, body))


def run(today, *words, **options):
    command = [*TAILRACE, *words, "--redis-url", today.url]
    return subprocess.check_output(command, env=clean_env(), text=True, timeout=120, **options)


def changes(released, found):
    """The release's fields that differ today. A reply may gain fields, or fill in a null."""
    return {name for name, value in released.items() if value not in (None, found.get(name))}


@pytest.mark.parametrize("name", json.loads(RECORDED)["streams"])
def test_half_finished_stream_goes_on_after_its_last_event(today, stored, name):
    stream = stored["streams"][name]
    path, received = f"/v1/streams/{stream['id']}", stream["received"]
    with send(today.port, "GET", path, Last_Event_ID=received[-1][0]) as reply:
        assert reply.status == 200
        rest = list(frames(reply))
    assert support.streamed_text(rest)
    assert support.streamed_text(received + rest) == stored["answers"]["streams"][name]
    with send(today.port, "GET", path) as reply:
        assert [id for id, _ in frames(reply)] == [id for id, _ in received + rest]


def test_stored_response_is_read_and_continued(today, stored):
    response, follow_up = stored["response"], stored["answers"]["follow_up"]
    path = f"/v1/responses/{response['id']}"
    assert not changes(response, get(today, path))
    assert get(today, f"{path}/input_items")["data"][0]["content"][0]["text"] == "Name a sea."
    body = follow_up["body"] | {"previous_response_id": response["id"]}
    assert get(today, "/v1/responses", body)["output"][0]["content"][0]["text"] == follow_up["text"]


def test_file_is_listed_and_read(today, stored):
    file = stored["file"]["object"]
    (listed,) = get(today, "/v1/files?purpose=batch")["data"]
    assert not changes(file, listed)
    assert read(today.port, f"/v1/files/{file['id']}/content") == stored["file"]["content"]


def test_unfinished_batch_completes(today, stored):
    path = f"/v1/batches/{stored['batch']}"
    output = wait_until(lambda: get(today, path)["output_file_id"], interval=0.1)
    assert get(today, path)["request_counts"] == {"total": 2, "completed": 2, "failed": 0}
    results = read(today.port, f"/v1/files/{output}/content").splitlines()
    assert support.answers(results) == stored["answers"]["batch"]


def test_inbox_lines_at_every_stage_get_one_result_each(today, stored):
    with BatchClient(today.url) as client:
        results = [(x.custom_id, x.response["body"]["choices"]) for x in client.results("inbox")]
    texts = [(name, choices[0]["text"]) for name, choices in results]
    assert sorted(texts) == sorted(stored["answers"]["inbox"].items())


def test_interrupted_batch_run_collects_the_lines_that_went_on(today, stored, tmp_path):
    for name, text in stored["files"].items():
        (tmp_path / name).write_text(text)
    run(today, "batch", "run", "in.jsonl", "-o", "out.jsonl", cwd=tmp_path)
    # A line that was sent again would have a reply with a new id.
    results = (tmp_path / "out.jsonl").read_text().splitlines()
    assert support.answers(results) == stored["answers"]["run"]
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl"}


def test_dead_letter_is_listed_and_retried(today, stored):
    (released,) = stored["dead_letters"]
    (letter,) = json.loads(run(today, "dead", "list", "--json"))["dead_letters"]
    assert not changes(released, letter)
    retried = json.loads(run(today, "dead", "retry", "--all", "--json"))
    assert retried["choices"] == stored["answers"]["retry"]


def test_totals_carry_over(today, stored):
    assert today.first_totals == stored["totals"]


def test_every_command_flag_and_variable_remains():
    assert set(INTERFACE["commands"]) - set(support.commands()) == set()


def test_every_route_is_described_and_answers(today):
    assert set(INTERFACE["routes"]) - set(support.routes(today.port)) == set()
    for route in INTERFACE["routes"]:
        with send(today.port, *re.sub(r"\{\w+\}", "unknown", route).split()) as reply:
            error = json.load(reply)["error"] if reply.status >= 400 else {}
        assert reply.status in (200, 400, 404), route
        assert "no route" not in error.get("message", ""), route


def test_every_metric_remains_with_its_type_and_labels(today):
    assert set(INTERFACE["metrics"]) - set(support.metrics(today.port)) == set()


def test_every_exported_name_takes_the_arguments_that_it_took():
    exports = support.exports()
    assert INTERFACE["exports"].keys() - exports.keys() == set()
    for name, released in INTERFACE["exports"].items():
        kept, added = exports[name][: len(released)], exports[name][len(released) :]
        assert kept == released, name
        assert all("=" in parameter for parameter in added), name
