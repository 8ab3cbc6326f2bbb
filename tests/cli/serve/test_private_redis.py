import contextlib
import os
import stat
import sys

import psutil
import pytest
import redis

from tailrace.cli.serve.private_redis import find_server, private_redis
from tailrace.protocol.errors import SetupError
from tests.support.processes import wait_until


@contextlib.contextmanager
def started(folder, *memory):
    with private_redis(folder, *memory) as server:
        child = server.service.spawn()
        try:
            wait_until(server.service.is_ready)
            with redis.Redis.from_url(server.url, decode_responses=True) as client:
                yield client
        finally:
            child.kill()


def test_it_is_persistent_never_evicts_and_is_closed_to_others(tmp_path):
    folder = tmp_path / "data"
    with started(folder) as client:
        assert client.config_get("maxmemory-policy") == {"maxmemory-policy": "noeviction"}
        assert client.info("memory")["maxmemory"] == 4 * 2**30
        assert psutil.Process(client.info()["process_id"]).net_connections("inet") == []
        assert stat.S_IMODE((folder / "redis.sock").stat().st_mode) == 0o600
        client.config_set("appendfsync", "always")  # A busy disk may otherwise delay the write.
        client.set("kept", "yes")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    with started(folder) as client:
        assert client.get("kept") == "yes"


def test_data_beyond_a_lowered_limit_loads_whole_and_only_new_data_is_refused(tmp_path):
    write = "for i = 1, 40 do redis.call('APPEND', ARGV[1] .. i, string.rep('x', 1e5)) end"
    with started(tmp_path) as client:
        client.config_set("appendfsync", "always")
        client.eval(write, 0, "in the base file")
        client.bgrewriteaof()
        wait_until(lambda: not client.info("persistence")["aof_rewrite_in_progress"])
        client.eval(write, 0, "in a transaction after it")
    with started(tmp_path, 2 * 2**20) as client:
        assert [client.strlen(key) for key in client.keys("in *")] == [10**5] * 80
        with pytest.raises(redis.OutOfMemoryError):
            client.set("more", "")


def test_its_files_are_private_in_a_folder_that_is_not_even_if_they_once_were(tmp_path):
    def open_to_others():
        return {
            path.name for path in (tmp_path, *tmp_path.rglob("*")) if path.stat().st_mode & 0o77
        }

    tmp_path.chmod(0o755)
    (tmp_path / "notes").touch()
    (tmp_path / "notes").chmod(0o644)
    usual = os.umask(0)
    try:
        with started(tmp_path) as client:
            client.save()
        assert {"appendonlydir", "dump.rdb"} <= {path.name for path in tmp_path.iterdir()}
        assert open_to_others() == {tmp_path.name, "notes"}
        for path in tmp_path.rglob("*"):
            path.chmod(0o755)
        with started(tmp_path):
            assert open_to_others() == {tmp_path.name, "notes"}
    finally:
        os.umask(usual)


@pytest.mark.parametrize("name", ["a b#?%é", "long" * 40], ids=["odd", "long"])
def test_any_folder_holds_its_socket(tmp_path, name):
    with started(tmp_path / name) as client:
        assert client.ping()
        assert (tmp_path / name / "redis.sock").is_socket()


def test_a_damaged_file_is_reported_in_the_words_of_redis(tmp_path):
    (tmp_path / "appendonlydir").mkdir()
    (tmp_path / "appendonlydir/appendonly.aof.manifest").write_text("nonsense\n")
    with private_redis(tmp_path) as server:
        child = server.service.spawn()
        status = wait_until(lambda: child.status)
        child.kill()
        assert "manifest" in str(server.service.failure(status))


def fake_server(folder, name, version):
    program = folder / name
    program.write_text(f"#!/bin/sh\necho 'Server v={version} sha=00000000:0 bits=64'\n")
    program.chmod(0o755)
    return str(program)


def test_an_old_redis_is_refused_and_valkey_serves_instead(tmp_path, monkeypatch):
    (environment := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(environment / "python"))
    with pytest.raises(SetupError, match="Redis is not installed"):
        find_server()
    fake_server(tmp_path, "redis-server", "6.2.14")
    with pytest.raises(SetupError, match=r"Redis 6\.2 is too old"):
        find_server()
    valkey = fake_server(tmp_path, "valkey-server", "10.0.1")
    assert find_server()[0] == valkey
    fetched = fake_server(environment, "redis-server", "7.0.15")
    assert find_server()[0] == fetched
