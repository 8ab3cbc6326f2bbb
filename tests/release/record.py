"""Run a release, kill it in the middle of its work, and record what it has stored and promised.

Install commit 63162d4 in an environment of its own, and then run, in the root of this checkout:

    PATH_TO_THAT_ENVIRONMENT/bin/python -m tests.release.record

It writes stored.json and interface.json. The tests need neither this script nor the release.
"""

import contextlib
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai

from tailrace import BatchClient
from tests.release import support
from tests.release.checkpoint import PIECES, write_checkpoint
from tests.release.dump import dump
from tests.release.support import API_KEY, MODEL, frames, read, send
from tests.support.processes import TAILRACE, Process, RedisServer, free_port, wait_until

HERE = Path(__file__).parent
SHORT, LONG = 2, 40  # Tokens.
QUESTION = [{"role": "user", "content": "Name a river."}]
WORD = {"name": "word", "schema": {"type": "string", "pattern": "^[a-z]{30}$"}}
STREAMS = {
    "chat": ("/v1/chat/completions", {"messages": QUESTION, "max_tokens": LONG}),
    "schema": (
        "/v1/chat/completions",
        {"messages": QUESTION, "response_format": {"type": "json_schema", "json_schema": WORD}},
    ),
    "completion": ("/v1/completions", {"prompt": "A river", "max_tokens": LONG}),
    "message": ("/v1/messages", {"messages": QUESTION, "max_tokens": LONG}),
    "response": ("/v1/responses", {"input": "Name a river.", "max_output_tokens": LONG}),
}
# The release's worker, slow enough to be killed in mid-stream. A prompt that begins "!" kills it.
SLOW_WORKER = f"""
import os, time
from tailrace.worker.engine.runner import Runner
run = Runner.run
def slowly(runner, slices):
    if any(sequence.tokens[:2] == [{PIECES.index("!")}] * 2 for sequence, _, _ in slices):
        os._exit(9)
    time.sleep(0.25)
    return run(runner, slices)
Runner.run = slowly
import tailrace.__main__
"""


def line(name, max_tokens):
    body = {"model": MODEL, "prompt": name, "max_tokens": max_tokens, "seed": 1}
    return json.dumps({"custom_id": name, "method": "POST", "url": "/v1/completions", "body": body})


def short_and_long(name):
    return f"{line(f'{name} short', SHORT)}\n{line(f'{name} long', LONG)}\n"


class Release(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.port = folder, free_port()
        self.model = write_checkpoint(folder / "model")
        self.redis = self.enter_context(RedisServer(folder))
        self.api = openai.OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key=API_KEY)
        self.batches = self.enter_context(BatchClient(self.redis.url))
        self._logs = (folder / f"{number}.log" for number in itertools.count())

    def start(self, *words, program=TAILRACE):
        command = [*program, *words, "--redis-url", self.redis.url]
        return self.enter_context(Process(command, next(self._logs), cwd=self.folder))

    def run(self, *words):
        command = [*TAILRACE, *words, "--redis-url", self.redis.url]
        return subprocess.check_output(command, cwd=self.folder, text=True)

    def gateway(self):
        flags = ["--port", self.port, "--api-key", API_KEY, "--expect-model", MODEL]
        process = self.start("gateway", *flags, "--queue-timeout", 3600)
        process.wait_until(lambda: "gateway listening" in process.output)
        return process

    def worker(self, program=(sys.executable, "-c", SLOW_WORKER)):
        flags = ["--model", self.model, "--served-name", MODEL, "--dtype", "float32"]
        return self.start("worker", *flags, "--threads", 1, "--lease", 2, program=program)

    def dead_letters(self):
        return json.loads(self.run("dead", "list", "--json"))["dead_letters"]


def interrupt(release):
    """Leave work at every stage, and return what its clients knew by then."""
    api, port, folder = release.api, release.port, release.folder
    gateway, worker = release.gateway(), release.worker()

    poison = {"model": MODEL, "prompt": "!!", "max_tokens": 8, "seed": 1, "stream": True}
    with send(port, "POST", "/v1/completions", poison):
        while not release.dead_letters():
            if worker.popen.poll() is not None:
                worker = release.worker()

    body = {"model": MODEL, "input": "Name a sea.", "max_output_tokens": 8, "seed": 1}
    response = json.loads(read(port, "/v1/responses", body))

    content = short_and_long("file")
    file = api.files.create(file=("in.jsonl", content.encode()), purpose="batch")
    batch = api.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
    )
    release.batches.submit("inbox", short_and_long("inbox").splitlines())
    (folder / "in.jsonl").write_text(short_and_long("run"))
    run = release.start("batch", "run", "in.jsonl", "-o", "out.jsonl")
    wait_until(lambda: api.batches.retrieve(batch.id).request_counts.completed)
    wait_until(lambda: (folder / "out.jsonl").exists() and (folder / "out.jsonl").read_text())

    opened, streams = {}, {}
    for seed, (name, (path, fields)) in enumerate(STREAMS.items()):
        body = {"model": MODEL, "seed": seed, "stream": True} | fields
        opened[name] = send(port, "POST", path, body, X_Resumable="true")
    for name, reply in opened.items():
        received = list(itertools.islice(frames(reply), 6 if name == "response" else 4))
        streams[name] = {"id": reply.headers["X-Request-Id"], "received": received}
    run.kill()
    worker.kill()
    assert api.batches.retrieve(batch.id).request_counts.completed == 1

    release.batches.submit("inbox", [line("inbox queued", SHORT)])
    wait_until(lambda: any("inbox queued" in str(x) for x in queue(release)))
    totals = support.counters(port)
    gateway.kill()
    release.batches.submit("inbox", [line("inbox unread", SHORT)])

    names = ("in.jsonl", "out.jsonl", "out.errors.jsonl", "out.jsonl.unfinished")
    return {
        "recorded_at": int(time.time()),
        "streams": streams,
        "response": response,
        "file": {"object": file.to_dict(), "content": content},
        "batch": batch.id,
        "dead_letters": release.dead_letters(),
        "totals": totals,
        "files": {name: (folder / name).read_text() for name in names},
        "redis": dump(release.redis.client),
    }


def queue(release):
    return release.redis.client.xrange(f"tailrace:{{{support.CELL}}}:queue:{MODEL}")


def finish(release, stored):
    """Let the release finish its own work, which gives the answers that the tests expect."""
    api, port = release.api, release.port
    release.gateway()
    release.worker(TAILRACE)
    streams = {}
    for name, stream in stored["streams"].items():
        with send(port, "GET", f"/v1/streams/{stream['id']}") as reply:
            streams[name] = support.streamed_text(frames(reply))
    body = {"model": MODEL, "input": "Another.", "max_output_tokens": 8, "seed": 1}
    follow_up = api.responses.create(
        previous_response_id=stored["response"]["id"], extra_body=body, model=MODEL
    )
    output = wait_until(lambda: api.batches.retrieve(stored["batch"]).output_file_id)
    release.run("batch", "run", "in.jsonl", "-o", "out.jsonl")
    return {
        "streams": streams,
        "follow_up": {"body": body, "text": follow_up.output_text},
        "batch": support.answers(api.files.content(output).text.splitlines()),
        "inbox": {
            each.custom_id: each.response["body"]["choices"][0]["text"]
            for each in release.batches.results("inbox")
        },
        "run": support.answers((release.folder / "out.jsonl").read_text().splitlines()),
        "retry": json.loads(release.run("dead", "retry", "--all", "--json"))["choices"],
    }


def main():
    with tempfile.TemporaryDirectory() as folder, Release(Path(folder)) as release:
        release.redis.client.config_set("maxmemory", "1gb")  # One metric needs a limit.
        stored = interrupt(release)
        stored["answers"] = finish(release, stored)
        interface = {
            "commands": support.commands(),
            "routes": support.routes(release.port),
            "metrics": support.metrics(release.port),
            "exports": support.exports(),
        }
    for name, document in (("stored", stored), ("interface", interface)):
        (HERE / f"{name}.json").write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    main()
