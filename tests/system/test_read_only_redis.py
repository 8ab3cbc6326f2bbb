"""A Redis that answers, but takes no writes."""

import json
import resource
import shutil
import sys
import urllib.error
import urllib.request

import pytest
from click.testing import CliRunner

from tailrace.cli.main import main
from tests.support.processes import TAILRACE, Process, RedisServer, free_port, wait_until


def replica(redis, is_broken):
    redis.client.replicaof(*(("127.0.0.1", free_port()) if is_broken else ("NO", "ONE")))


def too_few_replicas(redis, is_broken):
    redis.client.config_set("min-replicas-to-write", int(is_broken))


def full_disk(redis, is_broken):
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    limit = 1 if is_broken else resource.RLIM_INFINITY
    resource.prlimit(redis.popen.pid, resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("read-only"), free_port()
    # A write past the limit on a file's size then fails as on a full disk, and does not kill it.
    program = folder / "redis"
    server = shutil.which("redis-server") or "valkey-server"
    program.write_text(f'#!/bin/sh\ntrap "" XFSZ\nexec "{server}" "$@"\n')
    program.chmod(0o755)
    with RedisServer(folder, "--appendonly", "yes", program=program) as redis:
        flags = ["--redis-url", redis.url, "--port", port, "--gateway-lease", 2]
        with Process([*TAILRACE, "gateway", *flags], folder / "gateway.log"):
            yield redis, f"http://127.0.0.1:{port}/ready"


def why_not_ready(url):
    try:
        urllib.request.urlopen(url).close()
    except urllib.error.HTTPError as error:
        assert error.code == 503  # noqa: PT017
        return json.load(error)["error"]["message"]
    except OSError:
        return "It does not listen yet"
    return None


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(replica, "read-only replica"), (full_disk, "its disk"), (too_few_replicas, "fewer replicas")],
)
def test_ready_and_status_name_the_cause_for_as_long_as_it_lasts(deployment, fault, cause):
    redis, url = deployment

    def status(*flags):
        return CliRunner().invoke(main, ["status", "--redis-url", redis.url, *flags]).stdout

    def problems():
        return [problem["code"] for problem in json.loads(status("--json"))["problems"]]

    wait_until(lambda: not why_not_ready(url) and not problems())
    fault(redis, True)
    try:
        assert cause in wait_until(lambda: why_not_ready(url))
        assert problems() == ["redis_read_only"]
        page = " ".join(wait_until(lambda: "0 gateways" in (text := status()) and text).split())
        assert cause in page
        assert "No gateway" not in page
        assert "--cell" not in page
    finally:
        fault(redis, False)
    wait_until(lambda: not why_not_ready(url) and not problems())
