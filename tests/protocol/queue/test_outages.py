import asyncio

import pytest
import redis
import uvloop

from tailrace.protocol.queue.connection import connect_async, is_outage
from tailrace.protocol.queue.shards import Shards


@pytest.mark.parametrize(
    "connect", [connect_async, lambda url: Shards(url, "main").home.connect_async()]
)
def test_a_write_to_a_connection_that_uvloop_has_just_closed_is_an_outage(redis_server, connect):
    async def write_after_a_reset():
        async with connect(redis_server.url) as client:
            connection = await client.connection_pool.get_connection()
            connection._writer.transport.abort()
            await asyncio.sleep(0)
            with pytest.raises(redis.ConnectionError):
                await connection.send_command("PING")
            assert await client.ping()

    uvloop.run(write_after_a_reset())


def test_a_script_that_a_new_master_lacks_is_an_outage(redis_server):
    with pytest.raises(redis.RedisError) as caught:
        redis_server.client.evalsha("0" * 40, 0)
    assert is_outage(caught.value)
