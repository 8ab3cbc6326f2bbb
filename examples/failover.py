"""Kills a stream's worker and then its gateway, and checks that the text does not change.

It starts a Redis, two gateways and two workers of its own, and ends them again. It reads the
stream by hand to show how resuming works; `tailrace.Client` does that for you.
"""

import argparse
import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

QUESTION = "Describe the journey of a river from the mountains to the sea."
BETWEEN_FAULTS = 10  # Events.
HEADERS = {"X-Resumable": "true", "X-Show-Workers": "true"}

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
model = parser.parse_args().model
fetch = build_opener(ProxyHandler({})).open


class Fleet(contextlib.ExitStack):
    def start(self):
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="tailrace-")))
        self.processes = {}
        redis = shutil.which("redis-server") or "valkey-server"
        self.spawn("redis", redis, "--port", "0", "--unixsocket", "redis.sock", "--save", "")
        self.wait_for("redis", (self.folder / "redis.sock").exists)

        self.ports = {"gateway 1": free_port(), "gateway 2": free_port()}
        for name, port in self.ports.items():
            self.tailrace(name, "gateway", "--port", str(port))
        workers = ["worker A", "worker B"]
        # In float32 the text does not depend on how the work was divided into steps.
        engine = ["--model", os.path.realpath(model) if Path(model).is_dir() else model]
        engine += ["--served-name", "demo", "--dtype", "float32", "--device", "cpu"]
        engine += ["--threads", "1", "--kv-cache-size", "64MiB", "--max-model-len", "256"]
        for name in workers:
            self.tailrace(name, "worker", *engine, "--health-file", f"{name}.ready")
        for name in workers:
            self.wait_for(name, (self.folder / f"{name}.ready").exists)
        for name in self.ports:
            self.wait_for(name, lambda name=name: "gateway listening" in self.log(name))

    def tailrace(self, name, *arguments):
        redis = ["--redis-url", f"unix://{self.folder}/redis.sock"]
        self.spawn(name, sys.executable, "-m", "tailrace", *arguments, *redis)

    def spawn(self, name, *command):
        env = {key: value for key, value in os.environ.items() if not key.startswith("TAILRACE_")}
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(command, cwd=self.folder, env=env, stdout=log, stderr=log)
        self.processes[name] = self.enter_context(process)
        self.callback(process.kill)

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def wait_for(self, name, is_ready):
        while not is_ready():
            if self.processes[name].poll() is not None:
                raise SystemExit(f"{name} did not start:\n{self.log(name)}")
            time.sleep(0.1)

    def worker_named(self, id):
        return next(name for name in self.processes if "worker" in name and id in self.log(name))

    def kill(self, name):
        note(f"SIGKILL to {name}")
        self.processes[name].kill()
        self.processes[name].wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def note(text):
    print(f"\n    [{text}]", end="", flush=True)


def events(fleet):
    """Yields each piece of text, with the worker that wrote it and the gateway that sent it."""
    messages = [{"role": "user", "content": QUESTION}]
    body = {"model": "demo", "messages": messages, "temperature": 0, "max_tokens": 50}
    path, data = "/v1/chat/completions", json.dumps(body | {"stream": True}).encode()
    headers, worker, fields = dict(HEADERS), None, {}
    for gateway, port in fleet.ports.items():
        request = Request(f"http://127.0.0.1:{port}{path}", data, headers)
        lost = contextlib.suppress(ConnectionError, http.client.IncompleteRead)
        with lost, fetch(request, timeout=60) as reply:
            path, data = f"/v1/streams/{reply.headers['X-Request-Id']}", None
            for line in reply:
                name, _, value = line.decode().rstrip("\n").partition(": ")
                if not name and value.startswith("worker "):
                    worker = fleet.worker_named(value.split()[1])
                elif name:
                    fields[name] = value
                elif line == b"\n" and "data" in fields:  # Only now is the event whole.
                    if (payload := fields.pop("data")) == "[DONE]":
                        return
                    if "error" in (event := json.loads(payload)):
                        raise SystemExit(f"The stream failed: {event['error']['message']}")
                    headers["Last-Event-ID"] = fields["id"]
                    if text := event["choices"][0]["delta"].get("content"):
                        yield text, worker, gateway
    raise SystemExit("No gateway is left.")


def read(fleet, with_faults):
    """The whole text, and each pair of a worker and a gateway that it came through."""
    text, routes, count = "", [], 0
    for piece, worker, gateway in events(fleet):
        if (worker, gateway) not in routes:
            routes.append((worker, gateway))
            note(f"{worker} writes, through {gateway}")
            print()
            count = 0
        print(piece, end="", flush=True)
        text += piece
        count += 1
        if with_faults and count == BETWEEN_FAULTS and len(routes) < 3:
            fleet.kill(worker if len(routes) == 1 else gateway)
    return text, routes


with Fleet() as fleet:
    print(f"Starting Redis, two gateways, and two workers with {model} ...", flush=True)
    fleet.start()
    print("\nFirst, undisturbed:", end="")
    expected, _ = read(fleet, with_faults=False)
    print("\n\nThen the same request, with faults:", end="")
    found, routes = read(fleet, with_faults=True)

if found != expected:
    raise SystemExit("\n\nThe two texts differ.")
if len(routes) < 3:
    raise SystemExit("\n\nThe answer was over before both faults had struck.")
print(f"\n\nThe two texts are identical: {len(found)} characters, none lost or repeated.")
