"""What stops a command at its start is one line, and never a traceback."""

import json
import socket

import pytest

from tailrace.cli.serve.private_redis import private_redis
from tests.cli.support import tailrace
from tests.support.processes import free_port


def error_line(result):
    assert result.returncode == 1, result.stderr
    (line,) = [line for line in result.stderr.splitlines() if not line.startswith("{")]
    assert line.startswith("Error: ")
    assert "Traceback" not in result.stderr
    return line


@pytest.fixture
def busy_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


@pytest.fixture
def serve(tmp_path):
    def serve(*arguments, **variables):
        where = ["--port", free_port(), "--data-dir", tmp_path / "data"]
        return tailrace("serve", "--model", tmp_path / "absent", *where, *arguments, **variables)

    return serve


def test_serve_on_a_busy_port_fails_before_it_starts_anything(serve, busy_port, tmp_path):
    line = error_line(serve("--port", busy_port))
    assert f"{busy_port}: Address already in use" in line
    assert not (tmp_path / "data").exists()


def test_gateway_on_a_busy_port(redis_server, cell, busy_port):
    where = ["--redis-url", redis_server.url, "--cell", cell]
    assert str(busy_port) in error_line(tailrace("gateway", *where, "--port", busy_port))


def test_beyond_loopback_with_no_key_nothing_starts(serve, tmp_path):
    for result in (serve("--host", "0.0.0.0"), tailrace("gateway", "--host", "0.0.0.0")):
        assert "--api-key" in (line := error_line(result))
        assert "--no-auth" in line
    assert not (tmp_path / "data").exists()


def test_serve_on_a_folder_that_another_serve_holds(serve, tmp_path):
    with private_redis(tmp_path / "data"):
        assert "Another `tailrace serve` is using" in error_line(serve())


def test_serve_with_a_file_for_its_folder(serve, tmp_path):
    (tmp_path / "data").touch()
    assert "--data-dir" in error_line(serve())


def test_serve_ends_with_the_line_of_a_worker_that_cannot_start(serve, tmp_path):
    assert str(tmp_path / "absent") in error_line(serve())


def test_worker_with_an_unsupported_architecture(redis_server, cell, smol, tmp_path):
    for file in smol.iterdir():
        if file.name != "config.json":
            (tmp_path / file.name).symlink_to(file)
    config = {"model_type": "waterwheel", "architectures": ["WaterwheelForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    where = ["--redis-url", redis_server.url, "--cell", cell]
    line = error_line(tailrace("worker", *where, "--model", tmp_path))
    assert "'WaterwheelForCausalLM' of model_type 'waterwheel' is unknown" in line
