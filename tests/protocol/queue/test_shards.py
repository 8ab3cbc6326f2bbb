"""Shards, and the connections that follow them, on a real cluster."""

import contextlib

import pytest

from tailrace.protocol.queue.cell import Scripts
from tailrace.protocol.queue.shards import Shards
from tailrace.protocol.queue.subscription import subscribe, subscribe_async


def test_one_redis_has_only_the_home_shard_and_stores_no_list(redis_server, cell):
    shards = Shards(redis_server.url, cell)
    assert shards.refresh() == (shards.home,)
    assert not shards.is_cluster
    assert shards.home.keys.prefix == f"tailrace:{{{cell}}}:"
    assert not redis_server.client.keys(f"*{cell}*")


def test_every_node_leads_to_the_same_shard_on_each_master(redis_cluster, cell):
    found = [Shards(node.url, cell).refresh() for node in redis_cluster.nodes]
    assert len({tuple(shard.name for shard in shards) for shards in found}) == 1
    assert found[0][0].name == cell
    assert sorted(x.master for x in found[0]) == sorted(x.endpoint for x in redis_cluster.masters)


@pytest.mark.parametrize("servers", ["redis_server", "redis_cluster"])
async def test_what_a_script_publishes_reaches_both_kinds_of_subscriber(servers, request, cell):
    for shard in Shards(request.getfixturevalue(servers).url, cell).refresh():
        channel = shard.keys.frames("g").encode()
        async with shard.connect_async() as client:
            waited = subscribe(shard.connect(), [channel], 10)
            async with contextlib.aclosing(subscribe_async(client, [channel], 10)) as awaited:
                assert next(waited) == await anext(awaited) == (channel, None)
                await Scripts(client, shard.keys).run("watch", "g", 1000)
                assert next(waited) == await anext(awaited) == (channel, b"")
            waited.close()
