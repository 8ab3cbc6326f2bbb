"""Lists the source files whose functions run while a warm deployment serves one streamed chat.

A gateway and a worker note every call, with the thread or asyncio task that made it. They idle for
a while, and then serve several chats, one at a time. A thread or task works for a chat if it calls
something that never ran while idle, and then all its calls count. A file is listed if it is so
reached in every chat, which leaves out imports and polls. The heartbeat is left out by name: it
beats whether or not there are chats, but has more to report after one.
"""

import argparse
import asyncio
import contextlib
import runpy
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import tailrace
from tests.support.models import SMOL
from tests.support.processes import Process, RedisServer, free_port

PACKAGE = f"{Path(tailrace.__file__).parent}/"
TRACED = [sys.executable, "-c", "from benchmarks.files_crossed import run_traced; run_traced()"]
IDLE = 5  # Seconds, in which all periodic work comes round.
CLEAN_UP = 0.3  # Seconds after a reply's end in which its job is still being put away.


class Call(NamedTuple):
    time: float
    caller: str
    path: str
    line: str


def caller():
    with contextlib.suppress(RuntimeError):
        if task := asyncio.current_task():
            return f"task-{id(task)}"
    return threading.current_thread().name.replace(" ", "-")


def run_traced():
    """`tailrace`, which writes each `Call` to the file that its first argument names."""
    with Path(sys.argv.pop(1)).open("ab", buffering=0) as trace:

        def note(frame, *_):
            if (code := frame.f_code).co_filename.startswith(PACKAGE):
                function = f"{code.co_filename.removeprefix(PACKAGE)} {code.co_firstlineno}"
                trace.write(f"{time.monotonic()} {caller()} {function}\n".encode())

        threading.settrace(note)
        sys.settrace(note)
        runpy.run_module("tailrace", run_name="__main__")


def timed(function, *arguments):
    began = time.monotonic()
    function(*arguments)
    return began, time.monotonic()


def serve(folder, model, chats):
    """Return when the idle time began and ended, and then the same of each chat."""
    import openai  # Here, so that the traced processes do without it.

    with contextlib.ExitStack() as stack:
        redis, port = stack.enter_context(RedisServer(folder)), free_port()
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")

        def start(name, ready, *flags):
            command = [*TRACED, folder / name, name, "--redis-url", redis.url, *flags]
            process = stack.enter_context(Process(command, folder / f"{name}.log"))
            process.wait_until(lambda: ready in process.output, timeout=600)

        def chat(number):
            messages = [{"role": "user", "content": f"Count down from {100 + number}."}]
            request = {"model": model, "messages": messages, "max_tokens": 16, "stream": True}
            list(client.chat.completions.create(**request))
            time.sleep(CLEAN_UP)

        start("gateway", "gateway listening", "--port", port)
        start("worker", "worker ready", "--model", model, "--threads", 1)
        chat(-1)  # To warm up.
        return [timed(time.sleep, IDLE), *(timed(chat, number) for number in range(chats))]


def crossed(trace, spans):
    """The files that every chat reached, in the order of their first calls in the last."""
    lines = map(str.split, trace.read_text().splitlines())
    calls = [Call(float(at), *rest) for at, *rest in lines]
    idle, *chats = ([call for call in calls if start <= call.time <= end] for start, end in spans)
    periodic = {(call.path, call.line) for call in idle}
    reached = []
    for chat in chats:
        working = {call.caller for call in chat if (call.path, call.line) not in periodic}
        working.discard("heartbeat")
        reached.append(dict.fromkeys(call.path for call in chat if call.caller in working))
    return [path for path in reached[-1] if all(path in paths for paths in reached)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--chats", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        spans = serve(Path(folder), options.model, options.chats)
        files = {name: crossed(Path(folder, name), spans) for name in ("gateway", "worker")}
    for name, paths in files.items():
        print(f"The {name}, {len(paths)} files:", *paths, sep="\n  ")
    print(f"{len({*files['gateway'], *files['worker']})} files in all")


if __name__ == "__main__":
    main()
