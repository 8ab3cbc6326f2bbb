"""The Redis Cluster of the chart. Its nodes run as processes, on loopback."""

import contextlib
import os
import random
import shutil
import signal
import sys

import pytest
import redis

from tailrace.protocol.queue.connection import check_server
from tailrace.protocol.queue.shards import Shards
from tests.deploy.helm.support import Refused, Release, needs_helm
from tests.support.processes import Process, clean_env, wait_until

pytestmark = needs_helm

CLUSTER = {"redis": {"cluster": {"enabled": True}}, "secrets": {"redisPassword": {"value": "a b"}}}
DOMAIN = "tailrace-redis-cluster.llm.svc.cluster.local"


@contextlib.contextmanager
def pods(release, folder, subnet, port):
    """Each pod gets an address of `subnet` in place of its name. Yields the gateways' URL."""
    (*shell, script), env = release.process("redis-cluster")
    count = release.get("StatefulSet", "redis-cluster")["spec"]["replicas"]
    flavour = "redis" if shutil.which("redis-server") else "valkey"

    def localized(text):
        for number in range(count):
            text = text.replace(
                f"tailrace-redis-cluster-{number}.{DOMAIN}", f"{subnet}.{number + 1}"
            )
        return text.replace("6379", str(port))

    with contextlib.ExitStack() as stack:
        for number in range(count):
            (data := folder / str(number)).mkdir(exist_ok=True)
            own = localized(script.replace("$HOSTNAME", f"tailrace-redis-cluster-{number}"))
            own = own.replace("dir /data", f"dir {data}\nbind $host\nbind-source-addr $host")
            own = own.replace("redis-server", f"{flavour}-server")
            own = own.replace("redis-cli", f"{flavour}-cli")
            node = Process([*shell, own], data / "log", env=clean_env(**env), process_group=0)
            stack.enter_context(node)
            stack.callback(os.killpg, node.popen.pid, signal.SIGKILL)
        yield localized(release.settings("gateway").redis_url)


def eventually(function):
    def attempt():
        with contextlib.suppress(redis.RedisError):
            return function()

    return wait_until(attempt, interval=0.1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs many loopback addresses")
def test_charts_nodes_form_a_cluster_and_find_each_other_at_new_addresses(tmp_path):
    release = Release(CLUSTER)
    subnet, port = f"127.{random.randrange(1, 255)}", random.randrange(10_000, 20_000)

    def masters(shards, subnet):
        return len({x.master for x in shards.refresh() if x.master.startswith(subnet)}) == 3

    with pods(release, tmp_path, f"{subnet}.1", port) as url:
        shards = Shards(url, "main")
        eventually(lambda: masters(shards, f"{subnet}.1."))
        for shard in shards.all:
            client = shard.connect()
            eventually(lambda x=client, key=shard.keys.models: x.set(key, "kept"))
            eventually(lambda x=client: x.info()["connected_slaves"] == 1)
        assert all(server.info["aof_enabled"] for server in check_server(url))

    with pods(release, tmp_path, f"{subnet}.2", port) as url:
        shards = Shards(url, "main")
        eventually(lambda: masters(shards, f"{subnet}.2."))
        for shard in shards.all:
            assert eventually(lambda x=shard: x.connect().get(x.keys.models)) == b"kept"


def test_external_cluster_is_named_by_its_nodes():
    external = {"addresses": ["a.example:6379", "b.example:6379"], "tls": True}
    release = Release({"redis": {"cluster": {"enabled": True}, "external": external}})
    assert release.settings("gateway").redis_url == "rediss://a.example:6379,b.example:6379/0"
    assert not release.all("StatefulSet")
    with pytest.raises(Refused, match="only database 0"):
        Release({"redis": {"cluster": {"enabled": True}, "external": external | {"database": 1}}})
