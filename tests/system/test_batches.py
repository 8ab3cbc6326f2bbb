"""Batches on a tiny checkpoint in float32, with a Redis of their own that tests kill and fill."""

import http.client
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import redis

from tests.gateway.batches.support import ENDED, InboxProducer, line, outcomes
from tests.support.checkpoints import tiny_checkpoint
from tests.support.deployment import MODEL, Deployment
from tests.support.processes import RedisServer, wait_until

DOCS = (Path(__file__).parents[2] / "docs/batches.md").read_text()
COMPLETIONS = "/v1/completions"
SAMPLED = {"model": MODEL, "temperature": 0.8, "seed": 5}
QUESTION = [{"role": "user", "content": "Name a river."}]
REQUESTS = {
    "/v1/chat/completions": SAMPLED | {"messages": QUESTION, "max_tokens": 12, "n": 2},
    COMPLETIONS: SAMPLED | {"prompt": "A river", "max_tokens": 12},
    "/v1/messages": SAMPLED | {"messages": QUESTION, "max_tokens": 12},
    "/v1/responses": SAMPLED | {"input": "Name a river.", "max_output_tokens": 12},
}


@pytest.fixture(scope="module")
def site(tmp_path_factory, smol):
    folder = tmp_path_factory.mktemp("batches")
    model = tiny_checkpoint(folder / "model", tokenizer=smol)
    with (
        RedisServer(folder, "--appendonly", "yes") as server,
        Deployment(folder, server.url, "main") as site,
    ):
        names = ["--served-name", re.search(r'"model": "(.+?)"', DOCS)[1]]
        site.engine = site.worker(
            model, *names, "--dtype", "float32", "--lease", 1.5, restarting=True
        )
        site.front = site.gateway(restarting=True)
        site.server, site.producer = server, InboxProducer(server.client, "main")
        for process in (site.engine, site.front):
            process.wait_ready()
        yield site


def post(site, path, body):
    connection = http.client.HTTPConnection("127.0.0.1", site.front.port)
    connection.request("POST", path, json.dumps(body))
    reply = connection.getresponse()
    return reply.status, json.load(reply)


def start_batch(site, lines, endpoint):
    client = site.front.client
    file = client.files.create(file=("in.jsonl", b"\n".join(lines)), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h")


def output_of(site, batch):
    client = site.front.client
    wait_until(lambda: client.batches.retrieve(batch.id).status in ENDED, 200, 0.1)
    batch = client.batches.retrieve(batch.id)
    assert (batch.status, batch.error_file_id) == ("completed", None)
    text = client.files.content(batch.output_file_id).text
    return [json.loads(result) for result in text.splitlines()]


def results_of(site, name, count):
    producer = site.producer
    wait_until(lambda: producer.count(name) >= count and not producer.backlog(name), 200, 0.1)
    return producer.read(name)


def what_was_said(reply):
    said = reply.get("choices") or reply.get("content") or reply["output"][0]["content"]
    return said, reply["usage"].get("completion_tokens") or reply["usage"]["output_tokens"]


def test_redis_and_http_give_the_answers_of_the_online_api(site):
    lines = {path: line(path, path, **body) for path, body in REQUESTS.items()}
    site.producer.send(lines.values(), "same")
    batches = [start_batch(site, [data], path) for path, data in lines.items()]
    results = results_of(site, "same", 4) + [output_of(site, batch)[0] for batch in batches]
    assert len(results) == 8
    for result in results:
        _, online = post(site, result["custom_id"], REQUESTS[result["custom_id"]])
        assert what_was_said(result["response"]["body"]) == what_was_said(online)


@pytest.mark.skipif(not shutil.which("redis-cli"), reason="needs redis-cli")
def test_the_redis_cli_example_runs_as_written(site):
    (example,) = re.findall(r"```sh\n(redis-cli.*?)```", DOCS, re.DOTALL)
    to_our_port = f'redis-cli() {{ command redis-cli -p {site.server.port} "$@"; }}\n'
    printed = subprocess.check_output(["bash", "-ec", to_our_port + example], timeout=60)
    assert outcomes([json.loads(printed.splitlines()[-1])]) == {"a": 200}


def test_the_python_example_runs_as_written(site, tmp_path, monkeypatch):
    (example,) = re.findall(r"```python\n(import time.*?)```", DOCS, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    Path("requests.jsonl").write_bytes(line("a", model=MODEL, max_tokens=2))
    exec(example.replace("http://127.0.0.1:8000", site.front.url), {})
    assert outcomes([json.loads(Path("answers.jsonl").read_bytes())]) == {"a": 200}


def test_an_inbox_that_filled_redis_recovers(site):
    producer, client, sent = site.producer, site.server.client, 0
    request = {"model": MODEL, "prompt": "Hi", "max_tokens": 1, "user": "x" * 8000}
    site.front.signal(signal.SIGSTOP)
    try:
        client.config_set("maxmemory", client.info()["used_memory"] + 3 * 2**20)
        for sent in range(1000):
            try:
                producer.add({"batch": "full", "line": line(sent, COMPLETIONS, **request)})
            except redis.OutOfMemoryError:
                break
        site.front.signal(signal.SIGCONT)
        assert 100 < sent < 999
        assert outcomes(results_of(site, "full", sent)) == dict.fromkeys(map(str, range(sent)), 200)
        wait_until(lambda: post(site, COMPLETIONS, request)[0] == 200)
    finally:
        site.front.signal(signal.SIGCONT)
        client.config_set("maxmemory", 0)


def test_5000_lines_get_one_result_each_though_every_process_is_killed(site):
    def request(number):
        return {"model": MODEL, "prompt": f"Line {number}", "max_tokens": 2, "temperature": 0}

    def answered():
        return site.redis.xlen(f"{site.keys.prefix}output:{batch.id}")

    def restart_redis():
        site.server.kill()
        site.server.start()

    def kill(service):
        starts = service.starts
        os.kill(service.pid, signal.SIGKILL)
        service.wait_ready(starts + 1)

    lines = [line(number, COMPLETIONS, **request(number)) for number in range(5000)]
    batch = start_batch(site, lines, COMPLETIONS)
    site.producer.send(lines[:1000], "faults")
    for fault in (lambda: kill(site.engine), lambda: kill(site.front), restart_redis):
        goal = answered() + 100
        wait_until(lambda goal=goal: answered() >= goal, 100)
        assert answered() < 5000
        fault()

    through_redis, through_http = results_of(site, "faults", 1000), output_of(site, batch)
    assert outcomes(through_redis) == dict.fromkeys(map(str, range(1000)), 200)
    assert outcomes(through_http) == dict.fromkeys(map(str, range(5000)), 200)
    for result in through_redis[::100] + through_http[::500]:
        _, online = post(site, COMPLETIONS, request(result["custom_id"]))
        assert what_was_said(result["response"]["body"]) == what_was_said(online)
    wait_until(site.is_idle)
    assert not site.producer.kinds_of_key() & {"backlog", "ended", "lines", "running", "waiting"}
