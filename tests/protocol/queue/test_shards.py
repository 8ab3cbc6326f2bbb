"""Shards, and the connections that follow them, on real clusters."""

import asyncio
import contextlib
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
from structlog.testing import capture_logs

from tailrace.protocol.errors import SetupError
from tailrace.protocol.queue import connection
from tailrace.protocol.queue.cell import Scripts
from tailrace.protocol.queue.connection import check_server, is_outage
from tailrace.protocol.queue.shards import Shards
from tailrace.protocol.queue.subscription import subscribe, subscribe_async
from tests.support.certificates import self_signed
from tests.support.cluster import RedisCluster
from tests.support.processes import RedisServer, free_port, wait_until

RIGHTS = "on >secret ~tailrace:* &tailrace:* +@all -@dangerous +info"


def names(shards):
    return [shard.name for shard in shards]


def watch(client, shard, gateway="g"):
    """A script that writes keys which it does not declare, and publishes an empty frame."""
    return Scripts(client, shard.keys).run("watch", gateway, 60_000)


def watchers(client, shard):
    return client.zcard(f"{shard.keys.prefix}gateways")


def another(cluster, shard):
    owner = cluster.master_of(shard.slot)
    return next(node for node in cluster.masters if node is not owner)


def succeeds(function, *arguments):
    try:
        function(*arguments)
    except redis.RedisError as error:
        if is_outage(error):
            return False
        raise
    return True


@pytest.fixture(scope="module")
def clusters(tmp_path_factory):
    """Those that one test each may harm. They form together, as that is mostly waiting."""
    tls = self_signed(tmp_path_factory.mktemp("tls"), "DNS:localhost")
    named = ["--cluster-announce-hostname", "localhost"]
    named += ["--cluster-preferred-endpoint-type", "hostname"]
    kinds = {
        "replicated": ([], {"masters": 2, "replicas": 1}),
        "guarded": (named, {"masters": 2, "tls": tls}),
        "growing": ([], {"masters": 2}),
    }
    if shutil.which("valkey-server"):
        kinds["valkey"] = [], {"masters": 2, "program": "valkey-server"}
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in kinds}
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(kinds)) as threads:

        def form(kind):
            arguments, options = kinds[kind]
            return kind, stack.enter_context(RedisCluster(folders[kind], *arguments, **options))

        yield dict(threads.map(form, kinds))


def test_one_redis_has_only_the_home_shard_and_stores_no_list(redis_server, cell):
    shards = Shards(redis_server.url, cell)
    assert shards.refresh() == (shards.home,)
    assert not shards.is_cluster
    assert shards.home.keys.prefix == f"tailrace:{{{cell}}}:"
    assert not redis_server.client.keys(f"*{cell}*")


def test_every_node_leads_to_the_same_shard_on_each_master(redis_cluster, cell):
    urls = [node.url for node in redis_cluster.nodes]
    urls.append(redis_cluster.url.replace("//", f"//127.0.0.1:{free_port()},"))
    assert names(Shards(urls[0], cell).refresh(extend=False)) == [cell]
    with ThreadPoolExecutor(len(urls)) as threads:
        first, *others = threads.map(lambda url: Shards(url, cell).refresh(), urls)
    assert all(names(shards) == names(first) for shards in others)
    assert names(Shards(urls[0], cell).presume()) == names(first)
    assert first[0].name == cell
    assert sorted(x.master for x in first) == sorted(x.endpoint for x in redis_cluster.masters)


@pytest.mark.parametrize("servers", ["redis_server", "redis_cluster"])
async def test_what_a_script_publishes_reaches_both_kinds_of_subscriber(servers, request, cell):
    for shard in Shards(request.getfixturevalue(servers).url, cell).refresh():
        channel = shard.keys.frames("g").encode()
        async with shard.connect_async() as client:
            waited = subscribe(shard.connect(), [channel], 10)
            async with contextlib.aclosing(subscribe_async(client, [channel], 10)) as awaited:
                assert next(waited) == await anext(awaited) == (channel, None)
                await watch(client, shard)
                assert next(waited) == await anext(awaited) == (channel, b"")
            waited.close()


def test_what_a_script_publishes_does_not_reach_the_other_masters(redis_cluster, cell):
    for shard in Shards(redis_cluster.url, cell).refresh():
        channel = shard.keys.frames("g")
        with shard.connect() as client, another(redis_cluster, shard).client.pubsub() as listener:
            listener.subscribe(channel)
            listener.get_message(timeout=10)
            watch(client, shard)
            client.publish(channel, "broadcast")
            assert listener.get_message(timeout=10)["data"] == b"broadcast"


async def test_shard_is_away_while_its_slot_moves_and_then_whole(redis_cluster, cell):
    shard = Shards(redis_cluster.url, cell).refresh()[0]
    client, target = shard.connect(), another(redis_cluster, shard)
    keys = [f"{shard.keys.prefix}{number}" for number in range(20)]
    client.mset(dict.fromkeys(keys, 1))
    watch(client, shard, "before")
    messages = subscribe(client, [shard.keys.frames("g")], 10)
    next(messages)
    async with Shards(redis_cluster.url, cell).home.connect_async() as awaited:
        await watch(awaited, shard, "before")
        with redis_cluster.moving_slot(shard.slot, target):
            with pytest.raises(redis.ConnectionError, match="ASK"):
                watch(client, shard, "never")
            with pytest.raises(redis.ConnectionError, match="ASK"):
                await watch(awaited, shard, "never")
            with pytest.raises(redis.ConnectionError, match=r"TRYAGAIN|ASK"):
                client.mget(keys)
        assert list(messages) == []
        await watch(awaited, shard, "after")
    assert watchers(client, shard) == 2
    assert client.exists(*keys) == len(keys)
    assert shard.master == target.endpoint


def test_pipeline_that_meets_a_move_is_an_outage_and_is_not_repeated(redis_cluster, cell):
    shard = Shards(redis_cluster.url, cell).home
    client, key = shard.connect(), f"{shard.keys.prefix}count"
    client.incr(key)
    redis_cluster.move_slot(shard.slot, another(redis_cluster, shard))
    assert not succeeds(client.pipeline().incr(key).execute)
    assert client.pipeline().incr(key).execute() == [2]


def test_list_that_a_failover_lost_is_restored_by_whoever_knew_it(redis_cluster, cell):
    shards = Shards(redis_cluster.url, cell)
    first = names(shards.refresh())
    client = shards.home.connect()
    client.delete(shards.home.keys.shards)
    assert names(Shards(redis_cluster.url, cell).refresh()) == first
    redis_cluster.move_slot(shards.home.slot, another(redis_cluster, shards.home))
    wait_until(lambda: len(shards.refresh()) == 4)
    client.delete(shards.home.keys.shards)
    shards.refresh()
    assert names(Shards(redis_cluster.url, cell).refresh(extend=False)) == names(shards.all)


def test_master_that_is_added_gets_a_shard_once_it_has_a_slot(clusters, cell):
    cluster = clusters["growing"]
    shards = Shards(cluster.url, cell)
    before = shards.refresh()
    added = cluster.add_master()
    assert shards.refresh() == before
    cluster.move_slot(int(shards.home.slot == 0), added)
    (new,) = set(shards.refresh()) - set(before)
    assert new.master == added.endpoint
    assert watch(new.connect(), new) == []

    new_client = new.connect()
    added.cluster("DELSLOTS", new.slot)
    with pytest.raises(redis.ConnectionError, match="CLUSTERDOWN"):
        watch(new_client, new)


async def test_clients_leave_a_demoted_master_a_silent_one_and_a_dead_first_node(clusters, cell):
    cluster = clusters["replicated"]
    shard = Shards(cluster.url, cell).home
    first = cluster.master_of(shard.slot)
    hasty = Shards(f"{first.url}?socket_timeout=0.2", cell).home.connect()
    awaited = Shards(first.url, cell).home.connect_async()
    idle = Shards(first.url, cell).home.connect()
    watch(idle, shard, "a")
    await watch(awaited, shard, "b")
    wait_until(lambda: succeeds(watch, hasty, shard, "c"))

    def is_replicated(master):
        info = master.client.info("replication")
        return info.get("slave0", {}).get("state") == "online" and master.client.wait(1, 100)

    second = cluster.fail_over(first)
    await watch(awaited, shard, "d")
    wait_until(lambda: succeeds(watch, hasty, shard, "e"))

    wait_until(lambda: is_replicated(second))
    second.popen.send_signal(signal.SIGSTOP)
    first.cluster("FAILOVER", "TAKEOVER")
    wait_until(lambda: succeeds(watch, hasty, shard, "f"))
    async with asyncio.timeout(60), awaited:
        found = None
        while found is None:
            with contextlib.suppress(TimeoutError):
                found = await asyncio.wait_for(watchers(awaited, shard), 0.2)
    assert found == 6

    second.popen.send_signal(signal.SIGCONT)
    wait_until(lambda: is_replicated(first))
    first.kill()
    second.cluster("FAILOVER", "TAKEOVER")
    wait_until(lambda: succeeds(watch, idle, shard, "g"))
    assert watchers(idle, shard) == 7
    checked = {server.address for server in check_server(f"{first.url},{second.endpoint}")}
    assert checked & {first.endpoint, second.endpoint} == {second.endpoint}


async def test_tls_announced_hostnames_and_a_confined_user_work_together(clusters, cell):
    cluster = clusters["guarded"]
    for node in cluster.nodes:
        node.client.execute_command("ACL", "SETUSER", "tailrace", *RIGHTS.split())
    url = cluster.url.replace("//", "//tailrace:secret@")
    shards = Shards(url, cell).refresh()
    assert {x.master for x in shards} == {f"localhost:{node.port}" for node in cluster.nodes}
    for shard in shards:
        async with shard.connect_async() as client:
            await watch(client, shard)
        assert watchers(shard.connect(), shard) == 1
    assert [node.client.acl_log() for node in cluster.nodes] == [[], []]
    assert len(check_server(url)) == 2

    cluster.nodes[0].client.execute_command("ACL", "SETUSER", "tailrace", "-cluster|slots")
    with pytest.raises(SetupError, match=r"grant it \+cluster\|slots"):
        check_server(url)
    with pytest.raises(SetupError, match="refused the user or password"):
        check_server(url.replace("secret", "wrong"))


def test_valkey_moves_a_slot_atomically_under_scripts_and_loses_none_of_them(clusters, cell):
    if not (cluster := clusters.get("valkey")):
        pytest.skip("needs valkey-server")
    if int(cluster.nodes[0].client.info()["valkey_version"].partition(".")[0]) < 9:
        pytest.skip("needs Valkey 9")
    shard = Shards(cluster.url, cell).refresh()[1]
    client, target, count = shard.connect(), another(cluster, shard), 0
    with ThreadPoolExecutor(1) as thread:
        moved = thread.submit(cluster.move_slot_atomically, shard.slot, target)
        while not moved.done() or shard.master != target.endpoint:
            watch(client, shard, count := count + 1)
            assert not (moved.done() and moved.exception())
    assert watchers(client, shard) == count


def test_every_node_is_checked_and_full_coverage_is_explained(redis_cluster):
    last = redis_cluster.nodes[-1]
    with capture_logs() as logged:
        assert len(check_server(redis_cluster.url)) == 3
    assert "full-coverage" not in str(logged)
    with contextlib.ExitStack() as stack:
        stack.callback(last.client.config_set, "cluster-require-full-coverage", "no")
        stack.callback(last.client.config_set, "maxmemory-policy", "noeviction")
        last.client.config_set("cluster-require-full-coverage", "yes")
        with capture_logs() as logged:
            check_server(redis_cluster.url)
        assert "every shard stops while any master is lost" in str(logged)
        last.client.config_set("maxmemory-policy", "allkeys-lru")
        with pytest.raises(SetupError, match=f"{last.endpoint} is allkeys-lru"):
            check_server(redis_cluster.url)


def test_urls_that_lead_to_no_working_cluster_are_explained(redis_server, tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "_STARTUP_WAIT", 0)
    socket = tmp_path / "s"
    clustered = ["--cluster-enabled", "yes", "--cluster-port", free_port(), "--unixsocket", socket]
    with RedisServer(tmp_path, *clustered) as alone:
        for url, cause in [
            (alone.url, "its cluster has not been created"),
            (f"{alone.url}/1", "SELECT is not allowed|DB index"),
            (f"unix://{socket}", "is a node of a cluster"),
            (f"{redis_server.url},127.0.0.1:{alone.port}", "they are no cluster"),
            (f"{alone.url},", "is not valid"),
            (f"{alone.url},127.0.0.1:x", "is not valid"),
        ]:
            with pytest.raises(SetupError, match=cause):
                check_server(url)
