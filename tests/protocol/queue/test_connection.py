import asyncio
import contextlib
import shlex
import shutil
import subprocess

import pytest
import redis

from tailrace.protocol.errors import SetupError
from tailrace.protocol.events import Done, Text
from tailrace.protocol.queue import connection
from tailrace.protocol.queue.producer import Producer
from tests.protocol.support import CARD, Hands, events_of, eventually, job
from tests.support.processes import Process, RedisServer, free_port

SAID = [Text(0, "a"), Text(0, "b"), Done(3, 0, 2)]


async def carries_a_stream(url, midway=None):
    async with Producer(url, "main") as producer, producer.submit(job(), CARD) as feed:
        worker = Hands(url, "main", lease=30)
        worker.announce()
        assert await producer.find_model("m")
        (claim,) = worker.claim_all()
        worker.say(claim, SAID[0])
        assert worker.heartbeat(1)
        if midway:
            await midway(worker, claim)
        await asyncio.to_thread(worker.say, claim, *SAID[1:])
        return (await events_of(feed))[1:] == SAID


async def test_password_works_and_a_wrong_one_is_one_line_without_it(tmp_path):
    with RedisServer(tmp_path, "--requirepass", "p@ss/word") as server:
        assert await carries_a_stream(f"redis://:p%40ss%2Fword@127.0.0.1:{server.port}")
        with pytest.raises(SetupError, match="refused the user or password") as refusal:
            connection.check_server(f"redis://:hunter2@127.0.0.1:{server.port}")
    assert "hunter2" not in str(refusal.value)


async def test_acl_user_confined_to_our_keys_and_channels_works(tmp_path):
    rules = ["on", ">secret", "~tailrace:*", "&tailrace:*", "+@all", "-@dangerous", "+info"]
    with RedisServer(tmp_path) as server:
        server.client.execute_command("ACL", "SETUSER", "tailrace", *rules)
        assert await carries_a_stream(f"redis://tailrace:secret@127.0.0.1:{server.port}")
        assert server.client.acl_log() == []


async def test_tls_works_and_an_unknown_authority_is_refused(tmp_path, monkeypatch):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    request = shlex.split("openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext")
    files = ["-keyout", key, "-out", certificate]
    subprocess.run(
        [*request, "subjectAltName=IP:127.0.0.1", *files], check=True, capture_output=True
    )
    tls = ["--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key]
    with RedisServer(tmp_path, *tls, "--tls-auth-clients", "no"):
        assert await carries_a_stream(f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificate}")
        monkeypatch.setattr(connection, "_STARTUP_WAIT", 0)
        with pytest.raises(SetupError, match="certificate verify failed"):
            connection.check_server(f"rediss://127.0.0.1:{port}")
        with pytest.raises(SetupError, match="mismatch"):
            connection.check_server(f"rediss://localhost:{port}?ssl_ca_certs={certificate}")


@pytest.mark.skipif(not shutil.which("valkey-server"), reason="needs valkey-server")
async def test_valkey_works(tmp_path):
    with RedisServer(tmp_path, program="valkey-server") as server:
        assert "valkey_version" in server.client.info()
        assert await carries_a_stream(server.url)


async def test_stream_goes_on_after_sentinel_promotes_a_lagging_replica(tmp_path):
    folders = [tmp_path / name for name in ("master", "replica")]
    with contextlib.ExitStack() as stack:
        for folder in folders:
            folder.mkdir()
        master = stack.enter_context(RedisServer(folders[0], "--repl-diskless-sync-delay", 0))
        replica = stack.enter_context(
            RedisServer(folders[1], "--replicaof", "127.0.0.1", master.port)
        )
        await eventually(lambda: replica.client.info()["master_link_status"] == "up")
        (settings := tmp_path / "sentinel.conf").write_text(
            f"bind 127.0.0.1\nport {(port := free_port())}\ndir {tmp_path}\n"
            f"sentinel monitor queue 127.0.0.1 {master.port} 1\n"
            "sentinel down-after-milliseconds queue 500\nsentinel failover-timeout queue 2000\n"
        )
        command = [master.command[0], settings, "--sentinel"]
        sentinel = stack.enter_context(Process(command, tmp_path / "sentinel.log"))
        sentinel.wait_until(lambda: "+slave" in sentinel.output)

        async def fail_over(worker, claim):
            log = worker._keys.log(claim.job_id)
            first_record = claim.log[: 8 + int.from_bytes(claim.log[:4])]
            master.client.set(log, bytes(first_record))  # All that the replica is to know.
            await eventually(lambda: replica.client.get(log) == first_record)
            master.kill()

        url = f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{port}/queue"
        assert await carries_a_stream(url, fail_over)
        assert replica.client.info()["role"] == "master"


def test_redis_that_would_evict_live_logs_is_refused(tmp_path):
    with (
        RedisServer(tmp_path, "--maxmemory-policy", "volatile-lru") as server,
        pytest.raises(SetupError, match=r"volatile-lru.*set it to noeviction"),
    ):
        connection.check_server(server.url)


def test_old_redis_is_refused(redis_server, monkeypatch):
    monkeypatch.setattr(redis.Redis, "info", lambda client: {"redis_version": "6.2.14"})
    with pytest.raises(SetupError, match=r"Redis 6\.2\.14 is too old"):
        connection.check_server(redis_server.url)


@pytest.mark.parametrize("url", ["http://:hunter2@host", "redis+sentinel://:hunter2@host:1"])
def test_malformed_url_is_refused_without_quoting_it(url):
    with pytest.raises(SetupError, match="is not valid") as refusal:
        connection.check_server(url)
    assert "hunter2" not in str(refusal.value)
