"""A loopback server with the habits, good and bad, of other OpenAI-compatible servers."""

import contextlib
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from click.testing import CliRunner

from tailrace.cli.main import main

QUICK = ["--rounds=1", "--requests=1", "--workload=single"]


def bench(*arguments, **variables):
    variables = {"TAILRACE_BENCH_API_KEY": None} | variables
    return CliRunner().invoke(
        main, ["bench", *map(str, arguments)], env=variables, catch_exceptions=False
    )


def rows(table):
    """Each row's cells by heading, under its workload and server."""
    lines = [line for line in table.splitlines() if line.startswith("|")]
    head, _, *body = ([cell.strip() for cell in line[2:-2].split(" | ")] for line in lines)
    return {(cells[0], cells[1]): dict(zip(head, cells, strict=True)) for cells in body}


@dataclass
class StandIn:
    models: tuple = ("first", "second")
    key: str | None = None
    per_chunk: int = 1
    pause: float = 0.0  # Before each chunk.
    fault: str | None = None
    healthy_requests: int = 0  # Before the fault begins.
    context: int = 4096
    bodies: list = field(default_factory=list)
    authorizations: set = field(default_factory=set)

    def __enter__(self):
        self.closed = threading.Event()
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.habits = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=[0.005], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.closed.set()
        self._http.shutdown()
        self._http.server_close()

    @property
    def prompts(self):
        """Without the warm-up's."""
        return [body["prompt"] for body in self.bodies[1:]]


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        if self._admit("/v1/models"):
            cards = [{"id": name} for name in self.server.habits.models]
            self._reply(200, "application/json", [json.dumps({"data": cards})])

    def do_POST(self):
        habits = self.server.habits
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self._admit("/v1/completions"):
            return
        habits.bodies.append(body)
        fault = habits.fault if len(habits.bodies) > habits.healthy_requests else None
        if len(body["prompt"].split()) > habits.context:
            self._reply(400, "text/plain", ["The prompt is\n\x1b[31mtoo long"])
        elif fault == "does not stream":
            self._reply(200, "application/json", ["{}"])
        else:
            self._reply(200, "text/event-stream", self._stream(body, fault))

    def _stream(self, body, fault):
        habits = self.server.habits
        tokens = {"stops early": 3, "runs on": 1000}.get(fault, body["max_tokens"])
        for _ in range(tokens // habits.per_chunk):
            habits.closed.wait(habits.pause)
            yield _event(choices=[{"text": " ok" * habits.per_chunk, "finish_reason": None}])
            while fault == "stalls" and not habits.closed.wait(0.02):
                yield ": keep-alive\n\n"
            if fault == "breaks off":
                return
        yield {
            "errs": _event(error={"message": "out of memory"}),
            "babbles": "data: <html>\n\n",
        }.get(fault, _event(choices=[{"text": "", "finish_reason": "length"}]))
        if fault != "has no usage":
            counts = {"prompt_tokens": len(body["prompt"].split()), "completion_tokens": tokens}
            yield _event(choices=[], usage=counts)
        yield "data: [DONE]\n\n"

    def _admit(self, path):
        habits, given = self.server.habits, self.headers["Authorization"]
        habits.authorizations.add(given)
        if self.path != path:
            return self._reply(404, "text/plain", ["No such route"])
        if habits.key and given != f"Bearer {habits.key}":
            return self._reply(401, "text/plain", [f"Wrong key: {given}"])
        return True

    def _reply(self, status, kind, pieces):
        """As llama-server does, it offers to keep the connection, and then drops it."""
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.close_connection = True
        with contextlib.suppress(ConnectionError):
            for piece in pieces:
                self.wfile.write(f"{len(piece):x}\r\n{piece}\r\n".encode())
            self.wfile.write(b"0\r\n\r\n")


def _event(**fields):
    return f"data: {json.dumps(fields)}\n\n"
