"""KEDA's query and the chart's own commands, against real Redis servers and gateways."""

import asyncio
import contextlib
import shlex
import shutil
import subprocess
import urllib.request

import openai
import pytest
import redis

from tailrace.protocol.queue import connection
from tailrace.protocol.queue.cell import Keys
from tailrace.protocol.queue.consumer import Consumer
from tailrace.protocol.queue.producer import Producer
from tests.deploy.helm.keda import Scaler
from tests.deploy.helm.support import SCALING, Release, needs_helm
from tests.gateway.batches.support import InboxProducer, finish, numbered, start_batch
from tests.gateway.conftest import start_gateway  # noqa: F401
from tests.gateway.support import CHAT, until
from tests.gateway.worker import ScriptedWorker
from tests.protocol.admin.support import admins_of, enqueue
from tests.protocol.support import report
from tests.support.processes import TAILRACE, Process, RedisServer, clean_env, free_port

pytestmark = needs_helm

MODEL = "my org/model:v1"
PASSWORD = r"""p@ss/wo"rd\ $(x) `y` #%41'&+"""
VALUES = {"pools": [{"name": "pool", "model": MODEL}], **SCALING}
BACKLOG = 70  # More than is queued at once for a model with no worker.


class Installation:
    """The chart's Redis and gateway, with this machine's addresses and paths."""

    def __init__(self, stack, folder):
        secrets = {"redisPassword": {"value": PASSWORD}}
        release = Release(VALUES | {"secrets": secrets, "monitoring": {"serviceMonitor": True}})
        self.release, self.scaler = release, Scaler(release, "pool")
        redis_port, port = str(free_port()), free_port()
        address = f"127.0.0.1:{redis_port}"
        service = release.get("Service", "redis")["metadata"]
        in_cluster = f"{service['name']}.{service['namespace']}.svc.cluster.local:6379"
        assert self.scaler.given["address"] == in_cluster
        self.scaler.given["address"] = address
        self.url = release.settings("pool").redis_url.replace(in_cluster, address)
        flavour = "redis" if shutil.which("redis-server") else "valkey"

        (*shell, script), env = release.process("redis")
        script = script.replace("port 6379", f"port {redis_port}\nbind 127.0.0.1")
        script = script.replace("/data", str(folder)).replace("redis-server", f"{flavour}-server")
        env = clean_env(**env)
        server = stack.enter_context(Process([*shell, script], folder / "redis.log", env=env))
        _, *ping = release.container("redis")["readinessProbe"]["exec"]["command"]
        probe = [f"{flavour}-cli", "-p", redis_port, *ping]
        server.wait_until(
            lambda: not subprocess.run(probe, env=env, capture_output=True).returncode
        )
        self.redis = stack.enter_context(connection.connect(self.url))

        (_, *arguments), env = release.process("gateway")
        command = [*TAILRACE, *arguments, "--host=127.0.0.1", f"--port={port}"]
        env = clean_env(**env | {"TAILRACE_REDIS_URL": self.url})
        gateway = stack.enter_context(Process(command, folder / "gateway.log", env=env))
        gateway.wait_until(lambda: "gateway listening" in gateway.output)
        self.api = {"base_url": f"http://127.0.0.1:{port}/v1", "api_key": env["API_KEYS"]}

    def worker(self):
        settings = self.release.settings("pool")
        return ScriptedWorker(self.url, settings.cell, *settings.names)


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Installation(stack, tmp_path_factory.mktemp("chart"))


@pytest.fixture
def fresh(installation):
    installation.redis.flushall()
    assert installation.scaler.length() == 0
    assert installation.scaler.replicas(1) == 0
    return installation


@pytest.fixture
async def sdk(fresh):
    async with openai.AsyncOpenAI(**fresh.api, max_retries=0) as sdk:
        yield sdk


def test_service_monitors_key_opens_the_metrics(installation):
    (endpoint,) = installation.release.get("ServiceMonitor", "monitoring")["spec"]["endpoints"]
    key = installation.release.secret(endpoint["authorization"]["credentials"])
    url = installation.api["base_url"].removesuffix("/v1") + endpoint["path"]
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {key}"})
    with urllib.request.urlopen(request, timeout=30) as reply:
        assert b"tailrace_gateway_redis_up" in reply.read()


def test_charts_redis_is_persistent_evicts_nothing_and_asks_for_its_password(installation):
    info = installation.redis.info()
    assert (info["aof_enabled"], info["maxmemory_policy"]) == (1, "noeviction")
    with pytest.raises(redis.AuthenticationError):
        redis.Redis("127.0.0.1", info["tcp_port"]).ping()


async def test_one_waiting_request_wakes_a_pool_that_never_had_a_worker(fresh, sdk):
    asking = asyncio.create_task(sdk.chat.completions.create(**CHAT | {"model": MODEL}))
    await until(lambda: fresh.scaler.is_active() or asking.done())
    assert (fresh.scaler.length(), fresh.scaler.replicas(0)) == (1, 1)
    with fresh.worker():
        assert (await asking).choices[0].message.content
    assert fresh.scaler.replicas(1) == 0


async def test_batch_through_redis_wakes_the_whole_pool_until_it_is_done(fresh):
    producer = InboxProducer(fresh.redis, "main")
    producer.send(numbered(BACKLOG, model=MODEL))
    await until(lambda: fresh.scaler.replicas(0) == 4)
    with fresh.worker():
        await producer.results(BACKLOG)
    assert fresh.scaler.replicas(4) == 0


async def test_batch_through_http_wakes_the_whole_pool_until_it_is_done(fresh, sdk):
    batch = await start_batch(sdk, numbered(BACKLOG, model=MODEL))
    await until(lambda: fresh.scaler.replicas(0) == 4)
    with fresh.worker():
        _, output, _ = await finish(sdk, batch)
    assert len(output) == BACKLOG
    assert fresh.scaler.replicas(4) == 0


async def test_jobs_in_any_shard_of_a_cluster_wake_a_pool(redis_cluster, cell, start_gateway):  # noqa: F811
    release = Release(VALUES | {"cell": cell, "redis": {"cluster": {"enabled": True}}})
    scaler, settings = Scaler(release, "pool"), release.settings("gateway")
    service = release.get("Service", "gateway")["metadata"]
    assert (
        scaler.given["url"] == f"http://{service['name']}.{service['namespace']}.svc:8000/metrics"
    )
    assert "ServiceMonitor" not in {item["kind"] for item in release.objects}
    gateway = await start_gateway(
        redis_cluster.url, api_keys=settings.api_keys, expect_models=settings.expect_models
    )
    scaler.given["url"] = f"{gateway.url}/metrics"
    assert await asyncio.to_thread(scaler.replicas, 1) == 0
    async with Producer(redis_cluster.url, cell) as producer:
        _, second, third = admins_of(producer)
        for admin, jobs, replicas in ((third, 1, 1), (second, 16, 2)):
            for _ in range(jobs):
                await enqueue(admin, MODEL)
            assert await asyncio.to_thread(scaler.replicas, 0) == replicas


async def test_long_backlog_asks_for_more_workers_than_there_are(fresh, monkeypatch):
    """Only a window of it is in the stream, so that window must grow with the pool."""
    monkeypatch.setitem(fresh.scaler.spec, "maxReplicaCount", 100)
    slots = int(fresh.scaler.given["streamLength"])  # The fewest that the chart allows.
    InboxProducer(fresh.redis, "main").send(numbered(200, model=MODEL))
    for _ in range(4):
        worker = Consumer(
            fresh.url, "main", names=[MODEL], fingerprint="", max_model_len=9, lease=60
        )
        worker.heartbeat(slots, report(model=MODEL, max_sequences=slots))
    await until(lambda: fresh.scaler.replicas(4) == 8)


@pytest.mark.parametrize("through_sentinel", [False, True], ids=["direct", "sentinel"])
def test_keda_and_the_pods_reach_the_same_external_redis_over_tls(tmp_path, through_sentinel):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "ca.crt", free_port()
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*shlex.split(request), *names], check=True, capture_output=True)
    tls = ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    external = {"database": 3, "username": "us@r", "tls": True, "caSecret": "authority"}
    secrets = {"redisPassword": {"value": "p@ss/word"}, "sentinelPassword": {"value": "a&b+c"}}
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(RedisServer(tmp_path, "--tls-port", port, *tls))
        server.client.execute_command("ACL", "SETUSER", "us@r", "on", ">p@ss/word", "~*", "+@all")
        if through_sentinel:
            (file := tmp_path / "sentinel.conf").write_text(
                f"bind 127.0.0.1\nport 0\ntls-port {(sentinel_port := free_port())}\n"
                f"dir {tmp_path}\nrequirepass a&b+c\ntls-replication yes\n"
                f"tls-ca-cert-file {certificate}\nsentinel monitor queue 127.0.0.1 {port} 1\n"
            )
            command = [server.command[0], file, "--sentinel", *tls]
            sentinel = stack.enter_context(Process(command, tmp_path / "sentinel.log"))
            sentinel.wait_until(lambda: "+monitor" in sentinel.output)
            external["sentinelMaster"], port = "queue", sentinel_port
        external["addresses"] = [f"127.0.0.1:{port}"]
        values = VALUES | {"redis": {"external": external}, "secrets": secrets}
        release = Release(values, secrets={"authority": {"ca.crt": certificate.read_text()}})
        mounts = {m["name"]: m["mountPath"] for m in release.container("pool")["volumeMounts"]}
        url = release.settings("pool").redis_url.replace(mounts["redis-ca"], str(tmp_path))
        scaler = Scaler(release, "pool")
        assert not scaler.is_active()
        with connection.connect(url) as client:
            client.xadd(Keys("main").queue(MODEL), {"id": "a job"})
            assert client.acl_whoami() == "us@r"
        assert scaler.is_active()
        assert list(server.client.info("keyspace")) == ["db3"]
